// Loads and calls programs on a device's ExecuTorch runtime: runner FOLDER
//
// It reads requests from standard input and answers on standard output. link.py is the other side, and wire.py has
// the format. A failure is written to standard error, and ends the process. FOLDER holds each program while it is
// loaded, in a file without a name, so that nothing stays behind however the process ends.

#include <executorch/devtools/etdump/etdump_flatcc.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/platform/runtime.h>

#include <malloc.h>
#include <poll.h>
#include <sys/auxv.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <list>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

using executorch::aten::ScalarType;
using executorch::etdump::ETDumpGen;
using executorch::extension::Module;
using executorch::extension::TensorPtr;
using executorch::runtime::Error;
using executorch::runtime::EValue;

// The wheel has these functions, but not their header.
namespace executorch::extension::threadpool {
struct ThreadPool {
  size_t get_thread_count() const;
  bool _unsafe_reset_threadpool(uint32_t count);
};
ThreadPool* get_threadpool();
}  // namespace executorch::extension::threadpool

namespace {

// These three have twins in wire.py.
enum class Opcode : int64_t { kBegin, kLoad, kCall, kTimeRounds, kTrace, kEnd };
enum class ValueKind : int64_t { kNone, kTensor, kInt, kFloat, kBool, kText };
enum ExitStatus { kProgramFailed = 3, kDeviceFailed = 4 };

constexpr int kPoison = 0x7E;
// A delegate's kernels may read a little past the end of a tensor.
constexpr size_t kOverread = 128;
constexpr size_t kCacheLine = 64;

FILE* answers;

[[noreturn]] void fail(ExitStatus status, const std::string& message) {
  std::fprintf(stderr, "%s\n", message.c_str());
  _exit(status);
}

void check(Error error, const std::string& what) {
  if (error == Error::Ok) return;
  std::ostringstream message;
  message << what << " failed with error 0x" << std::hex << static_cast<unsigned>(error);
  fail(kProgramFailed, message.str());
}

int64_t now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

// Ends the process with SIGALRM if a program takes too long. So the other side can tell that from a lost connection.
struct TimeLimit {
  explicit TimeLimit(int64_t seconds) { alarm(seconds); }
  ~TimeLimit() { alarm(0); }
};

// Reading and writing.

void read_bytes(void* data, size_t size) {
  if (size && std::fread(data, size, 1, stdin) != 1) _exit(0);  // The other side has gone.
}

template <typename Number = int64_t>
Number read_number() {
  Number number;
  read_bytes(&number, sizeof number);
  return number;
}

std::string read_text() {
  std::string text(read_number(), '\0');
  read_bytes(text.data(), text.size());
  return text;
}

template <typename Number = int64_t>
void write_number(std::common_type_t<Number> number) {
  std::fwrite(&number, sizeof number, 1, answers);
}

void write_bytes(const void* data, size_t size) {
  write_number(size);
  if (size) std::fwrite(data, size, 1, answers);
}

void write_text(const std::string& text) { write_bytes(text.data(), text.size()); }

void write_value(const EValue& value) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    write_number<ValueKind>(ValueKind::kTensor);
    write_number(static_cast<int64_t>(tensor.scalar_type()));
    write_number(tensor.dim());
    for (auto size : tensor.sizes()) write_number(size);
    for (auto dim : tensor.dim_order()) write_number(dim);
    write_bytes(tensor.const_data_ptr(), tensor.nbytes());
  } else if (value.isInt()) {
    write_number<ValueKind>(ValueKind::kInt);
    write_number(value.toInt());
  } else if (value.isDouble()) {
    write_number<ValueKind>(ValueKind::kFloat);
    write_number<double>(value.toDouble());
  } else if (value.isBool()) {
    write_number<ValueKind>(ValueKind::kBool);
    write_number(value.toBool());
  } else if (value.isString()) {
    write_number<ValueKind>(ValueKind::kText);
    write_text(std::string(value.toString()));
  } else {
    write_number<ValueKind>(ValueKind::kNone);
  }
}

// A file that has no name. Its bytes come from standard input.
class NamelessFile {
 public:
  explicit NamelessFile(const std::string& folder) : size_(read_number()) {
    std::string name = folder + "/program-XXXXXX";
    descriptor_ = mkstemp(name.data());
    if (descriptor_ < 0) fail_to_write(folder);
    unlink(name.c_str());
    std::vector<char> chunk(1 << 16);
    for (size_t left = size_; left;) {
      const size_t size = std::min(left, chunk.size());
      read_bytes(chunk.data(), size);
      for (size_t done = 0; done < size;) {
        const ssize_t written = write(descriptor_, chunk.data() + done, size - done);
        if (written < 0) fail_to_write(folder);
        done += written;
      }
      left -= size;
    }
  }
  NamelessFile(const NamelessFile&) = delete;
  ~NamelessFile() { close(descriptor_); }

  bool empty() const { return size_ == 0; }
  std::string path() const { return "/proc/self/fd/" + std::to_string(descriptor_); }

 private:
  [[noreturn]] static void fail_to_write(const std::string& folder) {
    fail(kDeviceFailed, "cannot write the program to " + folder + ": " + std::strerror(errno));
  }

  size_t size_;
  int descriptor_;
};

// The arguments of a call, together with the memory that they point to.
class Arguments {
 public:
  void read() {
    for (auto count = read_number(); count > 0; --count) values.push_back(read_value());
  }

  std::vector<EValue> values;

 private:
  EValue read_value() {
    switch (read_number<ValueKind>()) {
      case ValueKind::kTensor: return EValue(*tensors_.emplace_back(read_tensor()));
      case ValueKind::kInt: return EValue(read_number());
      case ValueKind::kFloat: return EValue(read_number<double>());
      case ValueKind::kBool: return EValue(read_number() != 0);
      default: return EValue();
    }
  }

  TensorPtr read_tensor() {
    const auto dtype = static_cast<ScalarType>(read_number());
    std::vector<executorch::aten::SizesType> sizes(read_number());
    std::vector<executorch::aten::DimOrderType> order(sizes.size());
    for (auto& size : sizes) size = read_number();
    for (auto& dim : order) dim = read_number();
    const size_t size = read_number();
    auto& data = buffers_.emplace_back(size + kOverread);
    read_bytes(data.data(), size);
    return executorch::extension::make_tensor_ptr(sizes, data.data(), order, {}, dtype);
  }

  std::list<std::vector<char>> buffers_;
  std::list<TensorPtr> tensors_;
};

// A program that is loaded as an app loads it, from a file. It remembers its last call, so that it can be repeated.
class LoadedFile {
 public:
  explicit LoadedFile(const std::string& folder) : pte_(folder), weights_(folder) {}

  void load(bool is_traced) {
    std::vector<std::string> data_files;
    if (!weights_.empty()) data_files.push_back(weights_.path());
    auto tracer = is_traced ? std::make_unique<ETDumpGen>() : nullptr;
    module_ = std::make_unique<Module>(pte_.path(), data_files, Module::LoadMode::File, std::move(tracer), nullptr,
                                       nullptr, /*share_memory_arenas=*/true);
    // All methods are loaded at once, since loading one sets the state that it shares with the others.
    const auto names = module_->method_names();
    check(names.error(), "Loading the program");
    for (const auto& name : *names) check(module_->load_method(name), "Loading " + name);
  }

  void read_call() {
    method_ = read_text();
    arguments_ = std::make_unique<Arguments>();
    arguments_->read();
  }

  std::vector<EValue> call() {
    auto results = module_->execute(method_, arguments_->values);
    check(results.error(), "Calling " + method_);
    return std::move(*results);
  }

  void write_trace() {
    const auto dump = static_cast<ETDumpGen*>(module_->event_tracer())->get_etdump_data();
    write_bytes(dump.buf, dump.size);
    std::free(dump.buf);
  }

 private:
  NamelessFile pte_, weights_;
  std::string method_;
  std::unique_ptr<Arguments> arguments_;
  std::unique_ptr<Module> module_;
};

// Returns a figure of this process's memory, or -1 if the system does not tell it.
int64_t read_memory_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (int64_t kilobytes; word == field && status >> kilobytes) return kilobytes * 1024;
  }
  return -1;
}

// The requests. A job goes from `begin` to `end`.
class Server {
 public:
  explicit Server(std::string folder) : folder_(std::move(folder)), default_threads_(pool()->get_thread_count()) {}

  void serve(Opcode request) {
    switch (request) {
      case Opcode::kBegin: return begin();
      case Opcode::kLoad: return load();
      case Opcode::kCall: return call();
      case Opcode::kTimeRounds: return time_rounds();
      case Opcode::kTrace: return programs_.back().write_trace();
      case Opcode::kEnd: return end();
    }
    fail(kDeviceFailed, "an unknown request");
  }

 private:
  static executorch::extension::threadpool::ThreadPool* pool() {
    return executorch::extension::threadpool::get_threadpool();
  }

  static void set_option() {
    const std::string delegate = read_text(), key = read_text();
    executorch::runtime::BackendOption option;
    key.copy(option.key, sizeof option.key - 1);
    option.value = read_number() != 0;
    if (executorch::runtime::set_option(delegate.c_str(), {&option, 1}) != Error::Ok) {
      fail(kDeviceFailed, "cannot set the option " + key + " of " + delegate);
    }
  }

  void begin() {
    seconds_ = read_number();
    const size_t asked = read_number(), threads = asked ? asked : default_threads_;
    if (threads != pool()->get_thread_count()) pool()->_unsafe_reset_threadpool(threads);
    // glibc then overwrites memory as it is allocated and freed, so that reading stale memory gives wrong results.
    mallopt(M_PERTURB, read_number() ? kPoison : 0);
    for (auto count = read_number(); count > 0; --count) set_option();

    // What earlier jobs left is given back, and the system forgets their peak.
    malloc_trim(0);
    const bool has_forgotten = bool(std::ofstream("/proc/self/clear_refs") << "5" << std::flush);
    resident_at_start_ = has_forgotten ? read_memory_bytes("VmRSS:") : -1;
  }

  void load() {
    const bool is_traced = read_number();
    auto& program = programs_.emplace_back(folder_);
    const TimeLimit limit(seconds_);
    const int64_t start = now();
    program.load(is_traced);
    write_number(now() - start);
  }

  // Calls the program that was loaded last.
  void call() {
    programs_.back().read_call();
    std::vector<EValue> results;
    {
      const TimeLimit limit(seconds_);
      results = programs_.back().call();
    }
    write_number(results.size());
    for (const auto& result : results) write_value(result);
  }

  // Repeats the last call of each program, as `time_rounds` does in Python.
  void time_rounds() {
    const int64_t min_rounds = read_number(), max_rounds = read_number(), deadline = now() + read_number();
    const std::vector<char> other_weights(read_number(), 1);
    const clockid_t clock = read_number() ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC;
    std::vector<std::vector<int64_t>> samples(programs_.size());
    for (int64_t round = 0; round < max_rounds && (round < min_rounds || now() < deadline); ++round) {
      for (size_t place = 0; place < programs_.size(); ++place) {
        const size_t index = (place + round) % programs_.size();
        auto& program = *std::next(programs_.begin(), index);
        const volatile char* bytes = other_weights.data();
        for (size_t offset = 0; offset < other_weights.size(); offset += kCacheLine) (void)bytes[offset];
        const TimeLimit limit(seconds_);
        const int64_t start = now(clock);
        program.call();
        samples[index].push_back(now(clock) - start);
      }
    }
    write_number(samples.size());
    for (const auto& of_program : samples) {
      write_number(of_program.size());
      for (auto nanoseconds : of_program) write_number(nanoseconds);
    }
  }

  // Unloads the programs, and answers with the most memory that the job took.
  void end() {
    const int64_t peak = read_memory_bytes("VmHWM:");
    {
      const TimeLimit limit(seconds_);
      programs_.clear();
    }
    write_number(peak < 0 || resident_at_start_ < 0 ? -1 : std::max<int64_t>(peak - resident_at_start_, 0));
  }

  const std::string folder_;
  const size_t default_threads_;
  std::list<LoadedFile> programs_;
  int64_t seconds_ = 0, resident_at_start_ = -1;
};

bool adds_in_float16() {
#ifdef __aarch64__
  return getauxval(AT_HWCAP) & HWCAP_ASIMDHP;
#else
  return false;
#endif
}

void greet() {
  // A login script may have printed something before this line.
  std::fputs("\nlowerkit runner\n", answers);
  std::ostringstream cpu_info, delegates, kernels;
  cpu_info << std::ifstream("/proc/cpuinfo").rdbuf();
  for (size_t index = 0; index < executorch::runtime::get_num_registered_backends(); ++index) {
    delegates << *executorch::runtime::get_backend_name(index) << ' ';
  }
  for (const auto& kernel : executorch::runtime::get_registered_kernels()) kernels << kernel.name_ << ' ';
  write_text(cpu_info.str());
  write_text(delegates.str());
  write_text(kernels.str());
  write_number(adds_in_float16());
}

// Ends the process when the other side has gone, even in the middle of a long call.
void exit_at_hangup() {
  pollfd input{STDIN_FILENO, POLLRDHUP, 0};
  while (poll(&input, 1, -1) < 0) continue;
  _exit(0);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) fail(kDeviceFailed, "usage: runner FOLDER");
  const rlimit nothing{0, 0};
  setrlimit(RLIMIT_CORE, &nothing);
  std::signal(SIGALRM, SIG_DFL);
  answers = fdopen(dup(STDOUT_FILENO), "wb");
  dup2(STDERR_FILENO, STDOUT_FILENO);  // What libraries print must not get between the answers.
  std::thread(exit_at_hangup).detach();

  executorch::runtime::runtime_init();
  Server server(argv[1]);
  greet();
  while (true) {
    std::fflush(answers);
    server.serve(read_number<Opcode>());
  }
}
