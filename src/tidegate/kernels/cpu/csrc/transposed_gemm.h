// This header multiplies codes with many tokens. Each SIMD lane has a row of weights, and four activations at a time
// are broadcast to all the lanes. So 32 products are summed as integers before they are scaled, and nothing is added
// across lanes. On AVX-512, 512 products take 11 vector operations, where fragments take 16.
//
// A panel is one step of PANEL_ROWS rows. It stays in the L1 cache while all the tokens pass over it.
#pragma once

#include "slice_decoders.h"

namespace tg {
namespace {

constexpr int PANEL_VECTORS = 2, PANEL_ROWS = PANEL_VECTORS * LANES;
static_assert(CODE_PANEL_ROWS % PANEL_ROWS == 0);
// A tile's integer sums fit the registers. With 32 registers, so do its float sums.
constexpr int TILE_TOKENS = REGISTERS == 32 ? 6 : 4;

using SlicePanel = Slice[PANEL_VECTORS][STEP_SLICES];
// These are one token's results so far, for the rows of a panel.
using RowSums = FloatVec[PANEL_VECTORS];

// Fills a vector with one lane of another that is in memory, which takes only a load.
template <class Vector>
TG_INLINE Vector repeat_lane(const Vector& vector, u64 lane) {
  return Vector(WordVec{} + reinterpret_cast<const u32*>(&vector)[lane]);
}

// Adds the products of a panel and TOKENS tokens to their sums, and prefetches `prefetches` lines for each slice.
template <Range RANGE, int TOKENS>
TG_NOINLINE void multiply_tile(const SlicePanel& panel, u64 step, const Input* inputs, RowSums* __restrict sums,
                               Prefetcher& __restrict prefetcher, int prefetches) {
  const Q8Activations* x[TOKENS];
  RowSums tile[TOKENS];
  TG_UNROLL
  for (int token = 0; token < TOKENS; ++token) {
    x[token] = CodeFragment<RANGE>::activations(inputs[token]) + step * (16 / LANES);
    TG_UNROLL
    for (int v = 0; v < PANEL_VECTORS; ++v) tile[token][v] = sums[token][v];
  }
#pragma GCC unroll 1
  for (u64 slice = 0; slice < STEP_SLICES; ++slice) {
    prefetcher.advance(prefetches);
    const u64 part = 2 * slice / LANES, lane = 2 * slice % LANES;  // This is where the slice's first group is in `x`.
    // An integer that is added to the bits of ROUNDER makes a float that is larger by as much. So the sums need no
    // conversion, and the operation that scales them also takes ROUNDER away.
    Dots<RANGE> dots[TOKENS][PANEL_VECTORS];
    TG_UNROLL
    for (auto& token_dots : dots) {
      TG_UNROLL
      for (Dots<RANGE>& one : token_dots) one.sums = IntVec(splat(ROUNDER));
    }
    TG_UNROLL
    for (int word = 0; word < 8; ++word) {
      TG_UNROLL
      for (int token = 0; token < TOKENS; ++token) {
        const WordVec activations = repeat_lane(x[token][part].codes[word % 4], lane + word / 4);
        TG_UNROLL
        for (int v = 0; v < PANEL_VECTORS; ++v) dots[token][v].add(panel[v][slice].codes[word], activations);
      }
    }
    TG_UNROLL
    for (int token = 0; token < TOKENS; ++token) {
      const Q8Activations& own = x[token][part];
      const FloatVec scale = repeat_lane(own.scale, lane), scaled_rounder = repeat_lane(own.pairs, lane + 1);
      const FloatVec sum = repeat_lane(own.pairs, lane);
      TG_UNROLL
      for (int v = 0; v < PANEL_VECTORS; ++v) {
        const FloatVec products = multiply_subtract(FloatVec(dots[token][v].whole()), scale, scaled_rounder);
        tile[token][v] += panel[v][slice].offset * sum;
        tile[token][v] += panel[v][slice].scale * products;
      }
    }
  }
  TG_UNROLL
  for (int token = 0; token < TOKENS; ++token) {
    TG_UNROLL
    for (int v = 0; v < PANEL_VECTORS; ++v) sums[token][v] = tile[token][v];
  }
}

// Each token's results go to lines of their own, which are seldom in a cache.
TG_INLINE void prefetch_outputs(float* const* outputs, int tokens, int first_row) {
  for (int token = 0; token < tokens; ++token) {
    for (int row = 0; row < PANEL_ROWS; row += 16) __builtin_prefetch(outputs[token] + first_row + row, 1, 2);
  }
}

// The number of columns must be a multiple of 256.
template <class Slices>
TG_NOINLINE void transposed_gemm(const Matmul& matmul, int first_row, int end_row) {
  using Decoder = typename Slices::Decoder;
  const Matrix weights = matmul.weights;
  const int steps = weights.columns / Decoder::STEP_COLUMNS, passes = pieces(matmul.tokens, TILE_TOKENS);
  // A panel prefetches as many bytes of the following rows as it is unpacked from. Unpacking does as much of that as a
  // pass, so that memory is never idle.
  static_assert(PANEL_VECTORS * UNPACK_BURSTS == STEP_SLICES);
  const int slice_bytes = pieces(PANEL_ROWS * Decoder::STEP_BYTES, (passes + 1) * STEP_SLICES);
  const int prefetches = pieces(slice_bytes, 64);
  for (int start = first_row; start < end_row; start += PANEL_ROWS) {
    Slices decoders[PANEL_VECTORS] = {{weights, start}, {weights, start + LANES}};
    Prefetcher prefetcher = {weights.data + (start + PANEL_ROWS) * Decoder::row_bytes(weights),
                             u64(pieces(slice_bytes, prefetches))};
    RowSums sums[BATCH_TOKENS];
    __builtin_memset(sums, 0, matmul.tokens * sizeof(RowSums));
    for (int step = 0; step < steps; ++step) {
      SlicePanel panel;
      for (int v = 0; v < PANEL_VECTORS; ++v) decoders[v].unpack(step, panel[v], prefetcher, prefetches);
      for (int pass = 0, token = 0; pass < passes; ++pass) {
        // The passes share the tokens evenly, because a tile with few of them waits for its own sums.
        const int count = (matmul.tokens - token) / (passes - pass);
        if (step == 0) prefetch_outputs(matmul.outputs + token, count, start);
        with_constant<TILE_TOKENS>(count, [&](auto tokens) {
          multiply_tile<Slices::RANGE, tokens()>(panel, step, matmul.inputs + token, sums + token, prefetcher,
                                                 prefetches);
        });
        token += count;
      }
    }
    for (int token = 0; token < matmul.tokens; ++token) {
      // A copy of constant size is a few vector stores, and any other is a slow loop.
      float* out = matmul.outputs[token] + start;
      if (start + PANEL_ROWS <= end_row) {
        __builtin_memcpy(out, sums[token], sizeof(RowSums));
      } else {
        __builtin_memcpy(out, sums[token], (end_row - start) * sizeof(float));
      }
    }
  }
}

}  // namespace
}  // namespace tg
