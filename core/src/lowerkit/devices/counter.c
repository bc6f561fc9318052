// A plugin for QEMU that makes the emulated core's clocks count instructions.
//
// Every clock gains a microsecond with each instruction of the thread that reads it. So the runner, ExecuTorch's
// tracer and a delegate's profiler, whose unit may be the microsecond, all count instructions without being changed.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Packages of QEMU come without qemu-plugin.h, so this declares the part of it that is needed.
typedef struct { void* scoreboard; size_t offset; } ScoreboardField;
typedef struct { void* data; unsigned size; } ByteArray;
enum { kInlineAdd = 0 };
void* qemu_plugin_scoreboard_new(size_t size);
void* qemu_plugin_scoreboard_find(void* scoreboard, unsigned thread);
size_t qemu_plugin_tb_n_insns(const void* block);
bool qemu_plugin_write_memory_vaddr(uint64_t address, ByteArray* bytes);
void qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(void* block, int op, ScoreboardField field, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void* callback);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, void* callback);
void qemu_plugin_register_vcpu_syscall_ret_cb(uint64_t plugin, void* callback);

int qemu_plugin_version = 4;

// This is the number of the system call on aarch64.
enum { kClockGettime = 113 };

typedef struct {
  uint64_t instructions;
  // The clock_gettime that is under way writes its result here.
  uint64_t result_address;
} Thread;

static void* threads;

static void on_translation(uint64_t plugin, void* block) {
  const ScoreboardField instructions = {threads, offsetof(Thread, instructions)};
  qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(block, kInlineAdd, instructions, qemu_plugin_tb_n_insns(block));
}

static void on_system_call(uint64_t plugin, unsigned index, int64_t number, uint64_t clock, uint64_t result_address) {
  Thread* thread = qemu_plugin_scoreboard_find(threads, index);
  if (number == kClockGettime) thread->result_address = result_address;
}

static void on_return(uint64_t plugin, unsigned index, int64_t number, int64_t status) {
  if (number != kClockGettime || status != 0) return;
  const Thread* thread = qemu_plugin_scoreboard_find(threads, index);
  int64_t seconds_and_nanoseconds[] = {thread->instructions / 1000000, thread->instructions % 1000000 * 1000};
  ByteArray bytes = {seconds_and_nanoseconds, sizeof seconds_and_nanoseconds};
  qemu_plugin_write_memory_vaddr(thread->result_address, &bytes);
}

int qemu_plugin_install(uint64_t plugin, const void* info, int argc, char** argv) {
  threads = qemu_plugin_scoreboard_new(sizeof(Thread));
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(plugin, on_system_call);
  qemu_plugin_register_vcpu_syscall_ret_cb(plugin, on_return);
  return 0;
}
