cmake_minimum_required(VERSION 3.24)
project(run_pte CXX)
find_package(executorch REQUIRED)

add_executable(run_pte main.cpp)
set_property(TARGET run_pte PROPERTY CXX_STANDARD ${EXECUTORCH_CXX_STANDARD})
target_include_directories(run_pte PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_compile_definitions(run_pte PRIVATE ${EXECUTORCH_COMPILE_DEFINITIONS})
target_link_libraries(run_pte PRIVATE ${EXECUTORCH_LIBRARIES})
