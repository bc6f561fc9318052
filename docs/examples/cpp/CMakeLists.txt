cmake_minimum_required(VERSION 3.24)
project(lowerkit_examples CXX)
find_package(executorch REQUIRED)

add_executable(run_pte main.cpp)
add_executable(generate generate.cpp)

foreach(program run_pte generate)
  set_property(TARGET ${program} PROPERTY CXX_STANDARD ${EXECUTORCH_CXX_STANDARD})
  target_include_directories(${program} PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
  target_compile_definitions(${program} PRIVATE ${EXECUTORCH_COMPILE_DEFINITIONS})
  target_link_libraries(${program} PRIVATE ${EXECUTORCH_LIBRARIES})
endforeach()
