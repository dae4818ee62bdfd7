// The instructions that CUDA C++ has no plain spelling for. All exist from sm_80 on, or do nothing before sm_90.
#pragma once
#include "formats/base.h"

namespace tg {

// A kernel may start while the one before it still runs. Until `await_inputs` it may read only weights, and may
// write nothing; every block must call it.
TG_INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TG_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TG_INLINE u32 bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TG_INLINE u32 bf16_pair_fma(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// sums[16 x 8] += a[16 x 16] b[16 x 8], each spread over a warp as the PTX manual lays out for m16n8k16.
TG_INLINE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

TG_INLINE Four<u32>* dynamic_shared_memory() {
  extern __shared__ Four<u32> memory[];
  return memory;
}

TG_INLINE void start_copy(Four<u32>* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(shared))), "l"(global));
}

TG_INLINE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_OPEN>
TG_INLINE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_OPEN) : "memory");
}

// A generic load costs more than one that is known to be global, and an address read from a table is not.
TG_INLINE const u8* global_address(u64 address) {
  return static_cast<const u8*>(__cvta_global_to_generic(address));
}

// The compiler splits the copy of a struct into narrow loads, but not that of its own vector type.
TG_INLINE Four<u32> load_16_bytes(const void* address, int index) {
  const uint4 v = static_cast<const uint4*>(address)[index];
  return {{v.x, v.y, v.z, v.w}};
}

TG_INLINE void store_16_bytes(void* address, int index, Four<u32> v) {
  static_cast<uint4*>(address)[index] = {v.at[0], v.at[1], v.at[2], v.at[3]};
}

// For memory that the host writes while the GPU runs.
TG_INLINE Four<float> load_uncached(const Four<float>* address) {
  Four<float> v;
  asm volatile("ld.volatile.global.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.at[0]), "=f"(v.at[1]), "=f"(v.at[2]), "=f"(v.at[3])
               : "l"(address)
               : "memory");
  return v;
}

TG_INLINE u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace tg
