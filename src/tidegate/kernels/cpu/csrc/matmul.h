// This header multiplies rows of weights with tokens, on one thread. For a few tokens, the GEMV multiplies each
// fragment as soon as it is unpacked. For more, the GEMM unpacks a panel of rows once, and multiplies it in register
// tiles with code that knows no format. Both prefetch while they compute, so that the time for memory and for
// arithmetic overlap.
#pragma once

#include <type_traits>

#include "iq_row_decoders.h"
#include "row_decoders.h"

namespace tg {
namespace {

static_assert(MAX_GEMV_TOKENS == 4, "`totals` sums the accumulators of four tokens");

// A tile multiplies this much of each token's activations at a time, so that they stay in an L1 cache of 32 KiB.
constexpr u64 COLUMN_BLOCK_BYTES = 4608;

template <class Format>
constexpr bool HAS_CODES = std::is_same_v<decltype(plain(GroupOf<Format>{})), Codes>;

template <class Format>
using FragmentOf = typename RowDecoder<Format>::Fragment;

// Without fast shuffles, a format's scalar `read` unpacks codes faster than its decoder.
template <class Format>
constexpr bool USES_DECODER = SHUFFLES_ARE_FAST || !HAS_CODES<Format>;

TG_INLINE int smaller(int a, int b) { return a < b ? a : b; }
TG_INLINE int pieces(int count, int size) { return (count + size - 1) / size; }

// Calls `function` with `count`, from 1 to LIMIT, as a compile-time constant.
template <int LIMIT = MAX_GEMV_TOKENS, class Function>
TG_INLINE void with_constant(int count, Function function) {
  if (count == LIMIT) {
    function(std::integral_constant<int, LIMIT>{});
  } else if constexpr (LIMIT > 1) {
    with_constant<LIMIT - 1>(count, function);
  }
}

template <class Decoder, int TOKENS>
TG_NOINLINE void gemv(const Matmul& matmul, int first_row, int end_row) {
  using Fragment = typename Decoder::Fragment;
  const Matrix weights = matmul.weights;
  const u64 steps = weights.columns / Decoder::STEP_COLUMNS;
  const typename Fragment::Activations* x[TOKENS];
  for (int token = 0; token < TOKENS; ++token) x[token] = Fragment::activations(matmul.inputs[token]);
  for (int row = first_row; row < end_row; ++row) {
    Decoder decoder(weights, row);
    FloatVec sums[MAX_GEMV_TOKENS] = {};
    for (u64 step = 0; step < steps; ++step) {
      decoder.prepare(step);
      TG_UNROLL
      for (int part = 0; part < Decoder::PARTS; ++part) {
        const Fragment fragment = decoder.fragment(step, part);
        TG_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
          // Two accumulators keep a single token from waiting for its own sum.
          FloatVec& sum = sums[TOKENS == 1 ? part % 2 : token];
          sum = fragment.accumulate(sum, x[token][step * Decoder::PARTS + part]);
        }
      }
    }
    const FloatQuad results = TOKENS == 1 ? FloatQuad{total(sums[0] + sums[1])} : totals(sums);
    TG_UNROLL
    for (int token = 0; token < TOKENS; ++token) matmul.outputs[token][row] = results[token];
  }
}

// A panel is up to Fragment::PANEL_ROWS unpacked rows, each of `length` fragments.
template <class Fragment>
struct Panel {
  static_assert(Fragment::PANEL_ROWS % Fragment::TILE_ROWS == 0 && Fragment::PANEL_ROWS <= MAX_PANEL_ROWS);
  static constexpr int BLOCK_LENGTH = COLUMN_BLOCK_BYTES / sizeof(typename Fragment::Activations);

  Fragment* fragments;
  int length, first_row, rows;

  TG_INLINE Fragment* row(int index) const { return fragments + u64(index) * length; }
};

// This brings the next panel's weights into the L2 cache, in equal portions throughout the work on this panel.
struct Prefetcher {
  const u8* next;
  int lines_left, portion;

  TG_INLINE void advance(int portions) {
    const int lines = smaller(portions * portion, lines_left);
    for (int line = 0; line < lines; ++line) __builtin_prefetch(next + 64 * line, 0, 2);
    next += 64 * lines;
    lines_left -= lines;
  }
};

// Multiplies the whole panel with TOKENS tokens, in register tiles of Fragment::TILE_ROWS rows.
template <class Fragment, int TOKENS>
TG_NOINLINE void gemm_pass(Panel<Fragment> panel, const Input* inputs, float* const* outputs, Prefetcher& prefetcher) {
  constexpr int ROWS = Fragment::TILE_ROWS;
  const typename Fragment::Activations* x[TOKENS];
  for (int token = 0; token < TOKENS; ++token) x[token] = Fragment::activations(inputs[token]);
  FloatQuad results[Fragment::PANEL_ROWS] = {};
  for (int begin = 0; begin < panel.length; begin += panel.BLOCK_LENGTH) {
    const u64 end = smaller(begin + panel.BLOCK_LENGTH, panel.length);
    for (int first = 0; first < panel.rows; first += ROWS) {
      prefetcher.advance(ROWS);
      FloatVec sums[ROWS][MAX_GEMV_TOKENS] = {};
      for (u64 index = begin; index < end; ++index) {
        Fragment fragments[ROWS];
        TG_UNROLL
        for (int row = 0; row < ROWS; ++row) fragments[row] = panel.row(first + row)[index];
        TG_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
          TG_UNROLL
          for (int row = 0; row < ROWS; ++row) {
            sums[row][token] = fragments[row].accumulate(sums[row][token], x[token][index]);
          }
        }
      }
      TG_UNROLL
      for (int row = 0; row < ROWS; ++row) results[first + row] += totals(sums[row]);
    }
  }
  for (int token = 0; token < TOKENS; ++token) {
    float* out = outputs[token] + panel.first_row;
    for (int row = 0; row < panel.rows; ++row) out[row] = results[row][token];
  }
}

// The rows of the weights lie `row_bytes` apart.
template <class Fragment>
TG_NOINLINE void gemm(const Matmul& matmul, int first_row, int end_row, u8* scratch, u64 row_bytes,
                      void (*unpack)(Matrix, int row, Fragment*)) {
  const int length = pieces(matmul.weights.columns, Fragment::COLUMNS);
  const int passes = pieces(matmul.tokens, MAX_GEMV_TOKENS), blocks = pieces(length, Panel<Fragment>::BLOCK_LENGTH);
  for (int start = first_row; start < end_row; start += Fragment::PANEL_ROWS) {
    const int rows = smaller(Fragment::PANEL_ROWS, end_row - start);
    const int next_rows = smaller(rows, matmul.weights.rows - start - rows);
    const Panel<Fragment> panel = {reinterpret_cast<Fragment*>(scratch), length, start, rows};
    // Unpacking a row takes about as long as one pass over it.
    Prefetcher prefetcher = {matmul.weights.data + (start + rows) * row_bytes, pieces(next_rows * row_bytes, 64),
                             pieces(row_bytes, 64 * (passes + 1) * blocks)};
    for (int row = 0; row < rows; ++row) {
      prefetcher.advance(blocks);
      unpack(matmul.weights, start + row, panel.row(row));
    }
    // Stale bytes in the last tile's spare rows could be subnormal numbers, which are slow.
    __builtin_memset(panel.row(rows), 0,
                     (Fragment::PANEL_ROWS - rows) % Fragment::TILE_ROWS * sizeof(Fragment) * length);
    // The passes share the tokens evenly, because a pass with one token is bound by loading the panel.
    for (int pass = 0; pass < passes; ++pass) {
      const int token = matmul.tokens * pass / passes;
      with_constant(matmul.tokens * (pass + 1) / passes - token, [&](auto tokens) {
        gemm_pass<Fragment, tokens()>(panel, matmul.inputs + token, matmul.outputs + token, prefetcher);
      });
    }
  }
}

template <class Format>
void unpack_row(Matrix weights, int row, FragmentOf<Format>* __restrict fragments) {
  using Decoder = RowDecoder<Format>;
  constexpr u32 COLUMNS = FragmentOf<Format>::COLUMNS;
  const u32 columns = weights.columns, steps = USES_DECODER<Format> ? columns / Decoder::STEP_COLUMNS : 0;
  if constexpr (USES_DECODER<Format>) {
    Decoder decoder(weights, row);
    for (u64 step = 0; step < steps; ++step) {
      decoder.prepare(step);
      TG_UNROLL
      for (int part = 0; part < Decoder::PARTS; ++part) {
        fragments[step * Decoder::PARTS + part] = decoder.fragment(step, part);
      }
    }
  }
  // The format's scalar `read` unpacks what is left after the last whole step.
  if (columns % COLUMNS != 0) fragments[columns / COLUMNS] = FragmentOf<Format>{};
  for (u32 column = steps * Decoder::STEP_COLUMNS; column < columns; column += 16) {
    FragmentOf<Format>::set_group(fragments, column / 16, plain(Format::read(weights, row, column)));
  }
}

template <class Format>
void dequantize_row(Matrix weights, int row, float* out) {
  for (int column = 0; column < weights.columns; column += 16) {
    const auto group = plain(Format::read(weights, row, column));
    for (int i = 0; i < 16; ++i) {
      if constexpr (HAS_CODES<Format>) {
        out[column + i] = group.scale * float(i8(group.words[i / 4] >> 8 * (i % 4))) + group.offset;
      } else {
        out[column + i] = group.values[i];
      }
    }
  }
}

template <class Format>
void multiply(const Matmul& matmul, int first_row, int end_row, u8* panel) {
  using Decoder = RowDecoder<Format>;
  if constexpr (USES_DECODER<Format>) {
    if (matmul.tokens <= MAX_GEMV_TOKENS && matmul.weights.columns % Decoder::STEP_COLUMNS == 0) {
      return with_constant(matmul.tokens, [&](auto tokens) { gemv<Decoder, tokens()>(matmul, first_row, end_row); });
    }
  }
  gemm(matmul, first_row, end_row, panel, Decoder::row_bytes(matmul.weights), unpack_row<Format>);
}

}  // namespace
}  // namespace tg
