// This header wraps the PTX instructions that CUDA C++ has no plain spelling for. All but `wgmma` can be called from
// sm_80 on. The emulator in the tests replaces this one file.
#pragma once
#include "quant/csrc/base.h"

namespace tg {

// With programmatic dependent launch (PDL), a kernel may start while the previous one still runs. Until `pdl_wait` it
// may write nothing, and may read only weights or what the previous kernel has itself waited for. Every block must call
// it.
TG_INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TG_INLINE void pdl_launch_dependents() {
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

// Computes sums[16 x 8] += a[16 x 16] b[16 x 8]. The fragments are laid out as the PTX manual gives for m16n8k16.
TG_INLINE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices as the b fragments of `mma`. Lane 8i + r passes the address of row r of matrix i.
TG_INLINE Four<u32> ldmatrix_x4(const Four<u32>* row) {
  Four<u32> v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
               : "r"(u32(__cvta_generic_to_shared(row))));
  return v;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WGMMA = true;
#else
constexpr bool HAS_WGMMA = false;
#endif

// On Hopper, `mma` reaches only about half of the tensor cores' rate. Here a warpgroup of four warps multiplies 64
// columns of its rows with a panel of 8 * TILES tokens in shared memory, swizzled in lines of 128 bytes.
template <int TILES>
TG_INLINE void wgmma(float (&sums)[TILES][4], const u32 (&top)[8], const u32 (&bottom)[8], const void* panel) {
  constexpr u64 SWIZZLED = 1ull << 62, EIGHT_LINES_APART = 64ull << 32;
  const u64 descriptor = SWIZZLED | EIGHT_LINES_APART | 1 << 16 | u32(__cvta_generic_to_shared(panel)) / 16;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#define TG_TILE(i) "+f"(sums[n + i][0]), "+f"(sums[n + i][1]), "+f"(sums[n + i][2]), "+f"(sums[n + i][3])
#pragma unroll
  for (int k = 0; k < 8; k += 2) {
#pragma unroll
    for (int n = 0; n < TILES; n += 8) {
      if constexpr (TILES == 4) {
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,"
            "%15}, {%16,%17,%18,%19}, %20, 1, 1, 1, 0;"
            : TG_TILE(0), TG_TILE(1), TG_TILE(2), TG_TILE(3)
            : "r"(top[k]), "r"(bottom[k]), "r"(top[k + 1]), "r"(bottom[k + 1]), "l"(descriptor + k));
      } else {
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,"
            "%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
            : TG_TILE(0), TG_TILE(1), TG_TILE(2), TG_TILE(3), TG_TILE(4), TG_TILE(5), TG_TILE(6), TG_TILE(7)
            : "r"(top[k]), "r"(bottom[k]), "r"(top[k + 1]), "r"(bottom[k + 1]), "l"(descriptor + (64 * n + k)));
      }
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int n = 0; n < TILES; ++n) asm volatile("" : TG_TILE(0));  // This keeps any sum from being read before the wait.
#undef TG_TILE
}

TG_INLINE Four<u32>* dynamic_shared_memory() {
  extern __shared__ __align__(1024) Four<u32> memory[];
  return memory;
}

TG_INLINE void cp_async(Four<u32>* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(shared))), "l"(global));
}

TG_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_OPEN>
TG_INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_OPEN) : "memory");
}

// Call this between the arrival of a `cp_async` and a `wgmma` that reads it.
TG_INLINE void fence_proxy_async() {
  if constexpr (HAS_WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Tells the compiler that an address from a table is in global memory, since a generic load costs more.
TG_INLINE const u8* global_address(u64 address) { return static_cast<const u8*>(__cvta_global_to_generic(address)); }

// The compiler splits the copy of a struct into narrow loads, but not that of its own vector type.
TG_INLINE Four<u32> load_16_bytes(const void* address, int index) {
  const uint4 v = static_cast<const uint4*>(address)[index];
  return {{v.x, v.y, v.z, v.w}};
}

TG_INLINE void store_16_bytes(void* address, int index, Four<u32> v) {
  static_cast<uint4*>(address)[index] = {v.at[0], v.at[1], v.at[2], v.at[3]};
}

// Loads from memory that the host writes while the GPU runs.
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
