// This header replaces the real ptx.cuh, and CUDA itself, so that the GPU's kernels run on a CPU. Thread blocks run one
// after another. A block's threads are coroutines, which yield to each other at barriers.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "quant/csrc/base.h"

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __expf expf
#define __log2f log2f
#define __ldcg(address) *(address)
using std::max, std::min;

struct uint4 {
  unsigned x, y, z, w;
};

struct Index {
  unsigned x, y;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
using namespace tg;

constexpr int MOST_THREADS = 1024, STACK_BYTES = 64 * 1024;

struct Barrier {
  int expected, arrived, generation;
};

struct Thread {
  jmp_buf context;
  bool is_done;
  std::deque<std::vector<std::pair<void*, const void*>>> copy_groups;  // The last group is not yet committed.
};

inline Thread threads[MOST_THREADS];
inline Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
inline jmp_buf scheduler;
inline void (*body)();
inline unsigned started;

inline void yield_thread() {
  if (!_setjmp(threads[threadIdx.x].context)) _longjmp(scheduler, 1);
}

inline void arrive(Barrier& barrier) {
  const int generation = barrier.generation;
  if (++barrier.arrived == barrier.expected) barrier.arrived = 0, ++barrier.generation;
  while (barrier.generation == generation) yield_thread();
}

// Returns every lane's value. Two buffers alternate, since a lane may be one exchange ahead of the others.
template <class T>
const T* exchange(const T& value) {
  static T values[2][MOST_THREADS];
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  T* set = values[barrier.generation % 2];
  set[threadIdx.x] = value;
  arrive(barrier);
  return set + threadIdx.x / 32 * 32;
}

inline void run_thread() {
  for (;;) {
    yield_thread();
    body();
    threads[threadIdx.x].is_done = true;
  }
}

inline void start_threads() {
  for (; started < blockDim.x; ++started) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {std::malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, run_thread, 0);
    threadIdx.x = started;
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

inline void resume() {
  if (!_setjmp(scheduler)) _longjmp(threads[threadIdx.x].context, 1);
}

inline void run_block() {
  block_barrier = {int(blockDim.x)};
  for (Barrier& barrier : warp_barriers) barrier = {32};
  for (unsigned i = 0; i < blockDim.x; ++i) threads[i].is_done = false, threads[i].copy_groups.assign(1, {});
  for (bool is_running = true; std::exchange(is_running, false);)
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
      if (!threads[threadIdx.x].is_done) is_running = true, resume();
}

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

}  // namespace emulator

inline void __syncthreads() { emulator::arrive(emulator::block_barrier); }
inline void __syncwarp() { emulator::arrive(emulator::warp_barriers[threadIdx.x / 32]); }
inline int atomicAdd(int* address, int value) { return std::exchange(*address, *address + value); }
inline int atomicMin(int* address, int value) { return std::exchange(*address, std::min(*address, value)); }
inline unsigned atomicMax(unsigned* address, unsigned value) { return std::exchange(*address, std::max(*address, value)); }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline unsigned __float_as_uint(float value) { return tg::load<unsigned>(reinterpret_cast<tg::u8*>(&value)); }

inline int __syncthreads_count(bool is_counted) {
  static bool flags[emulator::MOST_THREADS];
  flags[threadIdx.x] = is_counted;
  __syncthreads();
  const int count = std::count(flags, flags + blockDim.x, true);
  __syncthreads();
  return count;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::exchange(value)[lane];
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return emulator::exchange(value)[threadIdx.x % 32 ^ distance];
}

inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* values = emulator::exchange(value);
  return *std::max_element(values, values + 32);
}

inline unsigned __reduce_min_sync(unsigned mask, unsigned value) { return ~__reduce_max_sync(mask, ~value); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned((low | tg::u64(high) << 32) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

namespace tg {

inline void pdl_wait() {}
inline void pdl_launch_dependents() {}

inline u32 bf16_pair(float low, float high) {
  const auto round = [](u32 bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
  return round(__float_as_uint(low)) | round(__float_as_uint(high)) << 16;
}

inline float half_of(u32 pair, int which) { return float_from_bf16(pair >> 16 * which); }

inline u32 bf16_pair_fma(u32 a, u32 b, u32 c) {
  // In doubles, since a CPU is slow with subnormal floats.
  const auto half = [](u32 pair, int which) { return double(half_of(pair, which)); };
  return bf16_pair(half(a, 0) * half(b, 0) + half(c, 0), half(a, 1) * half(b, 1) + half(c, 1));
}

// Lane 4g + t holds: of a, rows g (a0, a2) and g + 8 (a1, a3) at columns 2t, 2t + 1 (a0, a1) and those plus 8;
// of b, the same rows of column g; of the sums, rows g and g + 8 at columns 2t and 2t + 1.
inline void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  struct Fragments {
    u32 a[4], b[2];
  };
  const Fragments* lanes = emulator::exchange(Fragments{{a0, a1, a2, a3}, {b0, b1}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i)
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k)
      sums[i] += half_of(lanes[4 * g + k % 8 / 2].a[k / 8 * 2 + i / 2], k % 2) *
                 half_of(lanes[4 * (2 * t + i % 2) + k % 8 / 2].b[k / 8], k % 2);
}

inline Four<u32> ldmatrix_x4(const Four<u32>* row) {
  const Four<u32>* const* rows = emulator::exchange(row);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const Four<u32> v = {{rows[g]->at[t], rows[8 + g]->at[t], rows[16 + g]->at[t], rows[24 + g]->at[t]}};
  return v;
}

constexpr bool HAS_WGMMA = false;
void wgmma(...);
inline void fence_proxy_async() {}

inline Four<u32>* dynamic_shared_memory() {
  alignas(16) static Four<u32> memory[99 * 1024 / 16];
  return memory;
}

// A copy completes as late as it may, so that a missing wait shows.
inline void cp_async(Four<u32>* shared, const void* global) {
  if (u64(global) % 16) std::abort();  // A GPU would fault here.
  emulator::threads[threadIdx.x].copy_groups.back().emplace_back(shared, global);
}

inline void cp_async_commit() { emulator::threads[threadIdx.x].copy_groups.emplace_back(); }

template <int STILL_OPEN>
void cp_async_wait() {
  for (auto& groups = emulator::threads[threadIdx.x].copy_groups; groups.size() > STILL_OPEN + 1; groups.pop_front())
    for (auto [shared, global] : groups.front()) std::memcpy(shared, global, 16);
}

inline const u8* global_address(u64 address) { return reinterpret_cast<const u8*>(address); }
inline Four<u32> load_16_bytes(const void* address, int index) {
  if (u64(address) % 16) std::abort();  // A GPU would fault here.
  return static_cast<const Four<u32>*>(address)[index];
}

inline void store_16_bytes(void* address, int index, Four<u32> v) { static_cast<Four<u32>*>(address)[index] = v; }
inline Four<float> load_uncached(const Four<float>* address) { return *address; }
inline u64 nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

}  // namespace tg
