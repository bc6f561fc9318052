// Calls a model that takes and returns one float tensor: run_pte MODEL.pte NUMBER...

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

using executorch::extension::from_blob;
using executorch::extension::Module;

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  std::vector<float> numbers;
  for (int i = 2; i < argc; ++i) numbers.push_back(std::atof(argv[i]));

  Module module(argv[1]);
  auto input = from_blob(numbers.data(), {1, static_cast<int>(numbers.size())});
  const auto results = module.forward(input);
  if (!results.ok()) {
    std::fprintf(stderr, "ExecuTorch error 0x%x\n", static_cast<unsigned>(results.error()));
    return 1;
  }
  const auto output = results->at(0).toTensor();
  for (int i = 0; i < output.numel(); ++i) std::printf("%.7g\n", output.const_data_ptr<float>()[i]);
}
