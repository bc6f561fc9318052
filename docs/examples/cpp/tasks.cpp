// Does each task of lowerkit.pretrained as an app would: tasks TASK MODEL.pte < NUMBERS
// The numbers are the input as an app has it: tokens, samples, or an image's height and width and then its pixels.
// docs/tasks-in-an-app.md explains each function.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::extension::from_blob;
using executorch::extension::Module;
using executorch::runtime::BackendOptions;
using executorch::runtime::Error;
using executorch::runtime::EValue;
using Tokens = std::vector<int64_t>;
using Floats = std::vector<float>;

// Calls a method, and returns its first output. That is good until the next call to the same method.
Tensor call(Module& module, const char* method, const std::vector<EValue>& inputs) {
  const auto outputs = module.execute(method, inputs);
  if (!outputs.ok()) std::exit(1);
  return outputs->at(0).toTensor();
}

Floats values(const Tensor& tensor) {
  return {tensor.const_data_ptr<float>(), tensor.const_data_ptr<float>() + tensor.numel()};
}

// Returns the index of the largest value in each row.
Tokens best(const Tensor& logits) {
  const float* all = logits.const_data_ptr<float>();
  const int64_t width = logits.size(logits.dim() - 1);
  Tokens indices;
  for (const float* row = all; row < all + logits.numel(); row += width) {
    indices.push_back(std::max_element(row, row + width) - row);
  }
  return indices;
}

Floats embed(Module& module, Tokens ids) {
  Tokens mask(ids.size(), 1);
  const auto row = [](Tokens& x) { return from_blob(x.data(), {1, int(x.size())}, ScalarType::Long); };
  return values(call(module, "forward", {row(ids), row(mask)}));
}

int64_t classify_text(Module& module, Tokens ids, Tokens types) {
  Tokens mask(ids.size(), 1);
  const auto row = [](Tokens& x) { return from_blob(x.data(), {1, int(x.size())}, ScalarType::Long); };
  if (module.method_meta("forward")->num_inputs() == 1) return best(call(module, "forward", {row(ids)}))[0];
  return best(call(module, "forward", {row(ids), row(mask), row(types)}))[0];
}

Tokens label_tokens(Module& module, Tokens ids) {
  return best(call(module, "forward", {from_blob(ids.data(), {1, int(ids.size())}, ScalarType::Long)}));
}

int64_t classify_image(Module& module, uint8_t* rgb, int height, int width) {
  return best(call(module, "forward", {from_blob(rgb, {height, width, 3}, ScalarType::Byte)}))[0];
}

// Returns six numbers for each object: its label, its score, and its left, top, right and bottom edges.
Floats detect(Module& module, uint8_t* rgb, int height, int width, float threshold) {
  const auto outputs = module.forward(from_blob(rgb, {height, width, 3}, ScalarType::Byte));
  if (!outputs.ok()) std::exit(1);
  const Tokens labels = best(outputs->at(0).toTensor());
  const Floats scores = values(outputs->at(0).toTensor()), boxes = values(outputs->at(1).toTensor());
  Floats found;
  for (size_t box = 0; box < labels.size(); ++box) {
    const float score = scores[box * scores.size() / labels.size() + labels[box]], *edges = &boxes[4 * box];
    if (score <= threshold) continue;
    found.insert(found.end(), {float(labels[box]), score, edges[0], edges[1], edges[2], edges[3]});
  }
  return found;
}

int64_t classify_audio(Module& module, Floats samples) {
  return best(call(module, "forward", {from_blob(samples.data(), {int(samples.size())})}))[0];
}

Tokens spell(Module& module, Floats samples) {
  Tokens labels = best(call(module, "forward", {from_blob(samples.data(), {int(samples.size())})}));
  labels.erase(std::unique(labels.begin(), labels.end()), labels.end());
  return labels;
}

// Adds the likeliest token to those given, until one ends the text or the cache is full.
Tokens decode(Module& module, const Tensor& encoded, Tokens tokens) {
  const int64_t capacity = module.get("get_max_context_len")->toInt(), end = module.get("get_eos_ids")->toInt();
  for (int64_t position = 0; position < capacity - 1; ++position) {
    const auto id = from_blob(&tokens[position], {1, 1}, ScalarType::Long);
    const Tensor logits = call(module, "text_decoder", {id, encoded, from_blob(&position, {1}, ScalarType::Long)});
    if (position + 1 < int64_t(tokens.size())) continue;
    tokens.push_back(best(logits)[0]);
    if (tokens.back() == end) break;
  }
  return tokens;
}

Tokens translate(Module& module, Tokens ids, int64_t start) {
  const Tensor encoded = call(module, "encoder", {from_blob(ids.data(), {1, int(ids.size())}, ScalarType::Long)});
  return decode(module, encoded, {start});
}

Tokens transcribe(Module& module, Floats samples, Tokens prompt) {
  const Tensor features = call(module, "forward", {from_blob(samples.data(), {int(samples.size())})});
  return decode(module, call(module, "encoder", {features}), prompt);
}

// The rest serves only to run those functions from a shell.

template <typename Number>
void print(const std::vector<Number>& numbers) {
  for (const Number number : numbers) std::cout << number << '\n';
}

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  // Android and Apple builds have the weight cache on already. The libraries in the Python wheel do not.
  BackendOptions<1> options;
  if (options.set_option("weight_cache_enabled", true) != Error::Ok) return 1;
  if (executorch::runtime::set_option("XnnpackBackend", options.view()) != Error::Ok) return 1;

  const std::string task = argv[1];
  Module module(argv[2], Module::LoadMode::File);
  const Floats numbers{std::istream_iterator<float>(std::cin), {}};
  const Tokens ids(numbers.begin(), numbers.end());
  Tokens more;  // Further arguments are the types of a pair's tokens, or the tokens with which a decoder starts.
  std::transform(argv + 3, argv + argc, std::back_inserter(more), std::atoll);

  if (task == "embed") {
    print(embed(module, ids));
  } else if (task == "classify_text") {
    print(Tokens{classify_text(module, ids, more)});
  } else if (task == "label_tokens") {
    print(label_tokens(module, ids));
  } else if (task == "classify_image") {
    print(Tokens{classify_image(module, std::vector<uint8_t>(ids.begin() + 2, ids.end()).data(), ids[0], ids[1])});
  } else if (task == "detect") {
    print(detect(module, std::vector<uint8_t>(ids.begin() + 2, ids.end()).data(), ids[0], ids[1], 0.2f));
  } else if (task == "classify_audio") {
    print(Tokens{classify_audio(module, numbers)});
  } else if (task == "spell") {
    print(spell(module, numbers));
  } else if (task == "translate") {
    print(translate(module, ids, more.at(0)));
  } else if (task == "transcribe") {
    print(transcribe(module, numbers, more));
  } else {
    return 2;
  }
}
