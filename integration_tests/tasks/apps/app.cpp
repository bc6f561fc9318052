// Calls each C++ wrapper as an app would, in the folder of the programs. test_apps.py reads the rows that it prints.

#include <executorch/runtime/backend/interface.h>

#include <cstdio>
#include <fstream>
#include <iterator>

#include "Answerer.h"
#include "AudioClassifier.h"
#include "Chat.h"
#include "Ctc.h"
#include "Depth.h"
#include "Detector.h"
#include "Embedder.h"
#include "Foreign.h"
#include "FrameClassifier.h"
#include "HostileChat.h"
#include "ImageClassifier.h"
#include "Older.h"
#include "PhotoChat.h"
#include "Plain.h"
#include "Reader.h"
#include "Segmenter.h"
#include "Sentiment.h"
#include "Shared.h"
#include "Tagger.h"
#include "Translator.h"
#include "Voice.h"
#include "Whisper.h"
#include "ZeroShot.h"
#include "Module_.h"

void put(double number) { std::printf(" %.9g", number); }

void put(const std::string& text) {
  std::printf(" x");
  for (const unsigned char byte : text) std::printf("%02x", byte);
}

template <typename T>
void put(const std::vector<T>& values) {
  for (const T& value : values) put(value);
}

template <typename... Fields>
void row(const char* name, const Fields&... fields) {
  std::printf("row %s", name);
  (put(fields), ...);
  std::printf("\n");
}

template <typename Exception = std::invalid_argument, typename Call>
void refusal(const char* name, Call call) {
  try {
    call();
  } catch (const Exception& error) {
    row(name, std::string(error.what()));
  }
}

template <typename T>
std::vector<T> read_file(const char* path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  std::vector<T> values(file.tellg() / sizeof(T));
  file.seekg(0).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

std::vector<float> thin_out(const std::vector<float>& values) {
  std::vector<float> some;
  for (size_t place = 0; place < values.size(); place += 997) some.push_back(values[place]);
  return some;
}

bool stop(const std::string&) { return false; }

void read_texts() {
  Embedder embedder("Embedder.pte");
  const auto embedding = embedder.embed("A café");
  row("embedding", embedder.embed(""));
  row("embedding", embedding);
  refusal("long_text", [&] { embedder.embed(std::string(65537, 'a')); });
  for (const auto& one : Sentiment("Sentiment.pte").classify("The cat?", {"It sat."})) row("pair", one.label, one.score);
  Tagger tagger("Tagger.pte");
  for (const std::string text : {"", "😀 Zoë sat in York"}) {
    for (const auto& one : tagger.tag(text)) {
      row("entities", one.label, one.score, one.word, text.substr(0, one.start), text.substr(0, one.end));
    }
  }
  const std::string context = "😀 The cat sat in York.";
  const auto answer = Answerer("Answerer.pte").answer("Who sat?", {context});
  row("answer", answer.text, answer.score, context.substr(0, answer.start), context.substr(0, answer.end));
  ZeroShot::Options labels = {"sea\ncat"};
  labels.multi_label = true;
  row("candidates", ZeroShot("ZeroShot.pte").score("The cat sat.", labels));
  Voice voice("Voice.pte");
  Voice::Options manner;
  manner.seed = 3;
  const auto speech = voice.speak("A cat sat on the mat, and then it went away.", manner);
  row("voice", speech.size(), thin_out(speech));
  refusal("no_words", [&] { voice.speak(""); });
}

void see_images() {
  const auto rgb = read_file<uint8_t>("photo.rgb");
  ImageClassifier classifier("ImageClassifier.pte");
  for (const auto& one : classifier.classify(rgb, 160, 120)) row("image", one.label, one.score);
  refusal("few_pixels", [&] { classifier.classify(rgb, 160, 121); });
  refusal("wide_image", [&] { classifier.classify(std::vector<uint8_t>(3 * 401), 401, 1); });
  const auto frame = read_file<uint8_t>("frame.nv21");
  FrameClassifier of_frames("FrameClassifier.pte");
  for (const auto& one : of_frames.classify(frame, 160, 120, {90})) row("frame", one.label, one.score);
  refusal("odd_frame", [&] { of_frames.classify(frame, 160, 121); });
  refusal("few_bytes", [&] { of_frames.classify(frame, 160, 122); });
  Detector detector("Detector.pte");
  for (const float threshold : {1.0f, 0.2f}) {
    for (const auto& one : detector.detect(rgb, 160, 120, {threshold})) {
      row("objects", one.label, one.score, one.left, one.top, one.right, one.bottom);
    }
  }
  refusal<std::runtime_error>("threshold", [&] { detector.detect(rgb, 160, 120, {2}); });
  Segmenter segmenter("Segmenter.pte");
  const auto numbers = segmenter.segment(rgb, 160, 120);
  for (size_t place = 0; place < numbers.size(); place += 997) row("pixels", segmenter.labels().at(numbers[place]));
  row("depths", thin_out(Depth("Depth.pte").estimate(rgb, 160, 120)));
  row("reading", Reader("Reader.pte").describe(rgb, 160, 120, {6}).text);
  PhotoChat chat("PhotoChat.pte");
  chat.add_image(rgb, 160, 120);
  chat.add_image(rgb, 160, 120);
  row("photo_chat", chat.generate("Why?", {6}).text);
}

void write_texts() {
  Chat chat("Chat.pte");
  Chat::Options options;
  options.max_new_tokens = 6;
  options.system = "Sé";
  for (const std::string message : {"Hi", "Why?", "Anew"}) {
    std::string pieces;
    options.reset = message == "Anew";
    const auto written = chat.generate(message, options, [&](const std::string& piece) { return pieces += piece, true; });
    row("chat", pieces, written.ending == Chat::Ending::Length);
  }
  row("hostile_default", HostileChat("Chat.pte").generate("Hi", {6}).text);
  Translator translator("Translator.pte");
  for (const std::string text : {"A cat.", ""}) {
    row("stopped", translator.generate("A dog.", {12}, stop).ending == Translator::Ending::NotYet);
    row("translation", translator.generate(text, {12}).text);
  }
}

void hear_audio() {
  const auto clip = read_file<float>("clip.f32"), recording = read_file<float>("recording.f32");
  AudioClassifier classifier("AudioClassifier.pte");
  for (const auto& one : classifier.classify(clip)) row("audio", one.label, one.score);
  refusal("long_audio", [&] { classifier.classify(recording); });
  Whisper::Options options;
  options.language = "de";
  Whisper whisper("Whisper.pte");
  row("speech", whisper.transcribe(clip, options).text);
  options = {};
  options.return_timestamps = true;
  whisper.transcribe({recording.begin(), recording.begin() + 30400}, options, [&](const std::string& phrase) {
    return row("phrases", phrase, whisper.times()), true;
  });
  Ctc ctc("Ctc.pte");
  row("ctc", ctc.transcribe(recording).text);
  for (const auto& audio : {clip, std::vector<float>()}) {
    ctc.transcribe({recording.begin(), recording.begin() + 100000}, {true}, stop);
    row("ctc", ctc.transcribe(audio).text);
  }
  const std::string start = ctc.transcribe({clip.begin(), clip.begin() + 5000}, {true}).text;
  row("ctc", start + ctc.transcribe({clip.begin() + 5000, clip.end()}).text);
}

void pass_tensors() {
  Plain plain("Plain.pte");
  const auto first = plain.forward({{1, 2, 3, 4}, {2, 2}}, {{1, 0}, {2}}, 3);
  const auto second = plain.forward({{-1, -2}, {1, 2}}, {{5}, {1}}, 2);
  for (const auto& one : {first, second}) {
    row("plain", one.row_counts.values, one.scaled.values, one.scaled.shape, one.positive.values, one.positive.shape);
  }
  refusal("rank", [&] { plain.forward({{1, 2}, {2}}, {{1, 0}, {2}}, 3); });
  refusal("bound", [&] { plain.forward({std::vector<float>(10), {5, 2}}, {std::vector<int64_t>(5), {5}}, 3); });
  refusal("unequal", [&] { plain.forward({{1, 2}, {1, 2}}, {{1, 0}, {2}}, 3); });
  refusal("count", [&] { plain.forward({{1, 2, 3}, {2, 2}}, {{1, 0}, {2}}, 3); });
  row("bytes", plain.halve({{200, 4, 6, 8}, {1, 2, 1, 2}}).values);
  row("constants", plain.get_sizes().output_0, plain.get_sizes().output_1, plain.get_rate());
  row("bools", plain.negate({{1, 0}, {2}}).values);
  row("older", Older("Older.pte").forward({{1, 2}, {1, 2}}).values);
  const auto foreign = Foreign("Foreign.pte").forward({{1, 2, 3}, {3}});
  row("foreign", foreign.output_0.values, foreign.output_1.values);
  Module_ hostile("Module.pte");
  row("hostile_names", hostile.class_(), hostile.class_2(), hostile.method(), hostile.method_1_a_b_exit_e());
  Shared shared("Shared.pte", "Shared.ptd");
  shared.add({{1, 2}, {2}});
  shared.add({{1, 2}, {2}});
  row("shared", shared.read().values);
}

int main() {
  // Android and Apple builds have the weight cache on already. The libraries in the Python wheel do not.
  executorch::runtime::BackendOptions<1> options;
  if (options.set_option("weight_cache_enabled", true) != executorch::runtime::Error::Ok) return 1;
  if (executorch::runtime::set_option("XnnpackBackend", options.view()) != executorch::runtime::Error::Ok) return 1;
  read_texts();
  see_images();
  write_texts();
  hear_audio();
  pass_tensors();
}
