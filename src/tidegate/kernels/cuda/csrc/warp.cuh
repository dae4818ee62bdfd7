// This header has reductions over each LANES consecutive lanes of a warp. Every lane gets the result.
#pragma once
#include <ptx.cuh>

namespace tg {

constexpr u32 FULL_MASK = 0xffffffff;

template <int LANES = 32>
TG_INLINE float warp_sum(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(FULL_MASK, value, distance);
  return value;
}

template <int LANES = 32>
TG_INLINE float warp_max(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(FULL_MASK, value, distance));
  return value;
}

}  // namespace tg
