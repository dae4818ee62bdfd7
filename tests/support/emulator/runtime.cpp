// Thread blocks run one after another. A block's threads are coroutines, which yield to each other at barriers.
#include "runtime.h"

#include <setjmp.h>
#include <ucontext.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "quant/csrc/base.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
using namespace tg;

namespace {

constexpr int STACK_BYTES = 64 * 1024;

struct Barrier {
  int expected, arrived, generation;
};

struct Thread {
  jmp_buf context;
  bool is_done;
  std::deque<std::vector<std::pair<void*, const void*>>> copy_groups;  // The last group is not yet committed.
};

Thread threads[MOST_THREADS];
Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
jmp_buf scheduler;
void (*body)();
unsigned started;

void yield_thread() {
  if (!_setjmp(threads[threadIdx.x].context)) _longjmp(scheduler, 1);
}

void arrive(Barrier& barrier) {
  const int generation = barrier.generation;
  if (++barrier.arrived == barrier.expected) barrier.arrived = 0, ++barrier.generation;
  while (barrier.generation == generation) yield_thread();
}

void run_thread() {
  for (;;) {
    yield_thread();
    body();
    threads[threadIdx.x].is_done = true;
  }
}

void start_threads() {
  for (; started < blockDim.x; ++started) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {std::malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, run_thread, 0);
    threadIdx.x = started;
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

void resume() {
  if (!_setjmp(scheduler)) _longjmp(threads[threadIdx.x].context, 1);
}

void run_block() {
  block_barrier = {int(blockDim.x)};
  for (Barrier& barrier : warp_barriers) barrier = {32};
  for (unsigned i = 0; i < blockDim.x; ++i) threads[i].is_done = false, threads[i].copy_groups.assign(1, {});
  for (bool is_running = true; std::exchange(is_running, false);)
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
      if (!threads[threadIdx.x].is_done) is_running = true, resume();
}

}  // namespace

// All parameters are 64-bit integers or pointers, so every kernel can be called through one signature.
extern "C" void launch(void* kernel, unsigned columns, unsigned rows, unsigned count, const u64* arguments) {
  static void (*entry)(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64);
  static const u64* a;
  entry = reinterpret_cast<decltype(entry)>(kernel), a = arguments;
  body = [] {
    entry(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15]);
  };
  gridDim = {columns, rows}, blockDim = {count, 1};
  start_threads();
  for (blockIdx.y = 0; blockIdx.y < rows; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < columns; ++blockIdx.x) run_block();
}

void sync_block() { arrive(block_barrier); }
void sync_warp() { arrive(warp_barriers[threadIdx.x / 32]); }
int warp_syncs() { return warp_barriers[threadIdx.x / 32].generation; }

// Lane 4g + t holds: of a, rows g (a0, a2) and g + 8 (a1, a3) at columns 2t, 2t + 1 (a0, a1) and those plus 8;
// of b, the same rows of column g; of the sums, rows g and g + 8 at columns 2t and 2t + 1.
void mma(float (&sums)[4], const Fragments& own) {
  const auto half_of = [](u32 pair, int which) { return float_from_bf16(pair >> 16 * which); };
  const Fragments* lanes = exchange(own);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i)
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k)
      sums[i] += half_of(lanes[4 * g + k % 8 / 2].a[k / 8 * 2 + i / 2], k % 2) *
                 half_of(lanes[4 * (2 * t + i % 2) + k % 8 / 2].b[k / 8], k % 2);
}

void start_copy(void* shared, const void* global) {
  threads[threadIdx.x].copy_groups.back().emplace_back(shared, global);
}

void commit_copies() { threads[threadIdx.x].copy_groups.emplace_back(); }

void wait_for_copies(unsigned still_open) {
  for (auto& groups = threads[threadIdx.x].copy_groups; groups.size() > still_open + 1; groups.pop_front())
    for (auto [shared, global] : groups.front()) std::memcpy(shared, global, 16);
}

uint64_t nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

}  // namespace emulator
