// This header holds what the matmul kernels share for cutting their work into tiles.
#pragma once

#include <type_traits>

#include "simd/vectors.h"

namespace tg {
namespace {

TG_INLINE int smaller(int a, int b) { return a < b ? a : b; }
constexpr int pieces(int count, int size) { return (count + size - 1) / size; }

// Calls `function` with `count`, from 1 to LIMIT, as a compile-time constant.
template <int LIMIT, class Function>
TG_INLINE void with_constant(int count, Function function) {
  if (count == LIMIT) {
    function(std::integral_constant<int, LIMIT>{});
  } else if constexpr (LIMIT > 1) {
    with_constant<LIMIT - 1>(count, function);
  }
}

// This brings the next panel's weights into the L2 cache, evenly throughout the passes over this one, because a burst
// of prefetches stalls the arithmetic. It asks for a line several times, if `stride` is small, rather than branch.
struct Prefetcher {
  const u8* next;
  u64 stride;

  TG_INLINE void advance(int lines) {
    for (int line = 0; line < lines; ++line, next += stride) __builtin_prefetch(next, 0, 2);
  }
};

}  // namespace
}  // namespace tg
