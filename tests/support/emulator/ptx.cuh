// This header replaces the real ptx.cuh, and CUDA itself, so that the GPU's kernels run on a CPU.
#pragma once
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "quant/csrc/base.h"
#include "runtime.h"

#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __expf expf
#define __log2f log2f
#define __ffsll __builtin_ffsll
#define __popcll __builtin_popcountll
#define __ldcg(address) *(address)
using std::max, std::min;

struct uint4 {
  unsigned x, y, z, w;
};

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() { emulator::sync_warp(); }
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

inline unsigned __ballot_sync(unsigned, bool vote) {
  const bool* votes = emulator::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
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

inline u32 bf16_pair_fma(u32 a, u32 b, u32 c) {
  // In doubles, since a CPU is slow with subnormal floats.
  const auto half = [](u32 pair, int which) { return double(float_from_bf16(pair >> 16 * which)); };
  return bf16_pair(half(a, 0) * half(b, 0) + half(c, 0), half(a, 1) * half(b, 1) + half(c, 1));
}

inline void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  emulator::mma(sums, {{a0, a1, a2, a3}, {b0, b1}});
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

inline void cp_async(Four<u32>* shared, const void* global) {
  if (u64(global) % 16) std::abort();  // A GPU would fault here.
  emulator::start_copy(shared, global);
}

inline void cp_async_commit() { emulator::commit_copies(); }

template <int STILL_OPEN>
void cp_async_wait() {
  emulator::wait_for_copies(STILL_OPEN);
}

inline const u8* global_address(u64 address) { return reinterpret_cast<const u8*>(address); }
inline Four<u32> load_16_bytes(const void* address, int index) {
  if (u64(address) % 16) std::abort();  // A GPU would fault here.
  return static_cast<const Four<u32>*>(address)[index];
}

inline void store_16_bytes(void* address, int index, Four<u32> v) { static_cast<Four<u32>*>(address)[index] = v; }
inline Four<float> load_uncached(const Four<float>* address) { return *address; }
using emulator::nanoseconds;

}  // namespace tg
