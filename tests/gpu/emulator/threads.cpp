// Runs a kernel's threads as fibers that yield at barriers and shuffles.
//
// Each warp runs until it blocks, and blocks alternate the scheduling order, so a missing barrier
// gives a wrong result. A barrier that some thread never reaches aborts the process.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, gridDim;

namespace emulator {
namespace {

constexpr unsigned max_thread_count = 1024, warp_size = 32;
constexpr size_t stack_bytes = (128 << 10) + 192;  // or all stacks would share their cache sets

// swapcontext makes a system call each time; the compiler's own jumps do not.
using JumpBuffer = void* [5];

struct Barrier {
  unsigned lane_mask, arrived_count, generation;
};

struct Fiber {
  JumpBuffer jump_buffer;
  bool started, finished;
  const Barrier* awaited;
  unsigned generation;
  uint64_t shuffle_values[2];  // by the parity of the barrier's generation
};

Fiber fibers[max_thread_count];
Barrier block_barrier, warp_barriers[max_thread_count];  // by the first member's thread
JumpBuffer scheduler;
unsigned block_threads;
const std::function<void()>* running_kernel;

[[noreturn]] void abort_kernel(const char* reason) {
  std::fprintf(stderr, "emulated GPU, block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, reason);
  std::abort();
}

[[gnu::noipa]] void restore_context(void** destination) { __builtin_longjmp(destination, 1); }

[[gnu::noipa]] void switch_context(void** source_address, void** destination) {
  if (!__builtin_setjmp(source_address)) restore_context(destination);
}

void run_fiber() {
  for (Fiber& current = fibers[threadIdx.x];;) {
    (*running_kernel)();
    current.finished = true;
    switch_context(current.jump_buffer, scheduler);
  }
}

[[gnu::noipa]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = std::malloc(stack_bytes);
  context.uc_stack.ss_size = stack_bytes - threadIdx.x % 64 * 64;
  context.uc_link = nullptr;
  makecontext(&context, run_fiber, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void wait_at_barrier(Barrier& barrier, unsigned expected_count) {
  if (++barrier.arrived_count == expected_count) {
    barrier.arrived_count = 0;
    ++barrier.generation;
    return;
  }
  Fiber& current = fibers[threadIdx.x];
  current.awaited = &barrier;
  current.generation = barrier.generation;
  switch_context(current.jump_buffer, scheduler);
}

// Resumes each runnable thread of the warp once. Returns false if none is runnable.
bool advance_warp(unsigned first, bool backwards, unsigned& unfinished_count) {
  bool has_progress = false;
  for (unsigned step = 0; step < warp_size; ++step) {
    threadIdx.x = first + (backwards ? warp_size - 1 - step : step);
    Fiber& fiber = fibers[threadIdx.x];
    if (fiber.finished || (fiber.awaited && fiber.awaited->generation == fiber.generation)) {
      continue;
    }
    fiber.awaited = nullptr;
    fiber.started ? switch_context(scheduler, fiber.jump_buffer)
                  : (fiber.started = true, start_fiber());
    has_progress = true;
    unfinished_count -= fiber.finished;
  }
  return has_progress;
}

void run_block(bool backwards) {
  for (unsigned t = 0; t < max_thread_count; ++t) fibers[t].finished = t >= block_threads;
  const unsigned warp_count = (block_threads + warp_size - 1) / warp_size;
  for (unsigned unfinished_count = block_threads; unfinished_count;) {
    bool has_progress = false;
    for (unsigned step = 0; step < warp_count; ++step) {
      const unsigned first = warp_size * (backwards ? warp_count - 1 - step : step);
      while (advance_warp(first, backwards, unfinished_count)) has_progress = true;
    }
    if (!has_progress)
      abort_kernel("some threads wait at a barrier or shuffle that others never reach");
  }
}

}  // namespace

void run_grid(dim3 blocks, unsigned thread_count, const std::function<void()>& kernel) {
  static std::mutex launch_mutex;
  static bool backwards = false;
  const std::lock_guard<std::mutex> lock(launch_mutex);
  gridDim = blocks, block_threads = thread_count, running_kernel = &kernel;
  for (blockIdx.z = 0; blockIdx.z < blocks.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) run_block(backwards = !backwards);
    }
  }
}

uint64_t shuffle_xor(unsigned lane_mask, uint64_t bits, int distance) {
  const unsigned current = threadIdx.x, partner = current ^ unsigned(distance);
  if (!(lane_mask >> current % warp_size & lane_mask >> partner % warp_size & 1))
    abort_kernel("a shuffle leaves its mask");
  Barrier& barrier =
      warp_barriers[current / warp_size * warp_size + unsigned(__builtin_ctz(lane_mask))];
  if (barrier.arrived_count && barrier.lane_mask != lane_mask)
    abort_kernel("a shuffle's masks differ");
  barrier.lane_mask = lane_mask;
  const unsigned parity = barrier.generation % 2;
  fibers[current].shuffle_values[parity] = bits;
  wait_at_barrier(barrier, unsigned(__builtin_popcount(lane_mask)));
  return fibers[partner].shuffle_values[parity];
}

}  // namespace emulator

void __syncthreads() {
  emulator::wait_at_barrier(emulator::block_barrier, emulator::block_threads);
}
