// This header multiplies rows of weights with tokens, on one thread. For codes and a few tokens, the GEMV multiplies
// each fragment as soon as it is unpacked. Otherwise the GEMM multiplies a panel of rows in register tiles, unless the
// format and the number of tokens suit transposed_gemm.h. All of them prefetch while they compute, so that the time for
// memory and for arithmetic overlap.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "float_row_decoders.h"
#include "iq_row_decoders.h"
#include "row_decoders.h"
#include "tiling.h"
#include "transposed_gemm.h"

namespace tg {
namespace {

// A pass over a panel multiplies it with up to this many tokens, whose accumulators `totals` sums together.
constexpr int PASS_TOKENS = 4;

// With more tokens than this, unpacking a panel of rows first pays for itself. AVX-512 multiplies so quickly that
// writing and reading the panel would take much of its time.
constexpr int MAX_GEMV_TOKENS = LANES == 16 ? 2 * PASS_TOKENS : PASS_TOKENS;
// The GEMV reads all its tokens' activations for each row, so it takes more than PASS_TOKENS only while they fit an L1
// cache of 48 KiB.
constexpr u64 GEMV_ACTIVATION_BYTES = 42 * 1024;

// A tile multiplies this much of its tokens' activations at a time, so that they stay in an L1 cache of 32 KiB.
constexpr u64 COLUMN_BLOCK_BYTES = 18 * 1024;

// A single pass is bound by memory, and a thread's last panel prefetches rows that another thread multiplies. A small
// panel wastes less bandwidth on that.
constexpr int ONE_PASS_ROWS = 6;

template <class Format>
constexpr bool HAS_CODES = std::is_same_v<decltype(plain(GroupOf<Format>{})), Codes>;

// Without fast shuffles, a format's scalar `read` unpacks codes faster than its decoder.
template <class Format>
constexpr bool USES_DECODER = SHUFFLES_ARE_FAST || !HAS_CODES<Format>;

template <class Decoder, int TOKENS>
TG_NOINLINE void gemv(const Matmul& matmul, int first_row, int end_row) {
  using Fragment = typename Decoder::Fragment;
  const Matrix weights = matmul.weights;
  const u64 steps = weights.columns / Decoder::STEP_COLUMNS;
  const typename Fragment::Activations* x[TOKENS];
  for (int token = 0; token < TOKENS; ++token) x[token] = Fragment::activations(matmul.inputs[token]);
  for (int row = first_row; row < end_row; ++row) {
    Decoder decoder(weights, row);
    FloatVec sums[pieces(TOKENS, 4)][4] = {};
    for (u64 step = 0; step < steps; ++step) {
      decoder.prefetch(step);
      decoder.prepare(step);
      TG_UNROLL
      for (int part = 0; part < Decoder::PARTS; ++part) {
        const Fragment fragment = decoder.fragment(step, part);
        TG_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
          // Two accumulators keep a single token from waiting for its own sum.
          FloatVec& sum = sums[token / 4][TOKENS == 1 ? part % 2 : token % 4];
          sum = fragment.accumulate(sum, x[token][step * Decoder::PARTS + part]);
        }
      }
    }
    TG_UNROLL
    for (int token = 0; token < TOKENS; ++token) {
      matmul.outputs[token][row] = TOKENS == 1 ? total(sums[0][0] + sums[0][1]) : totals(sums[token / 4])[token % 4];
    }
  }
}

// A panel is up to Fragment::PANEL_ROWS rows that are multiplied together. `decoder(i)` reads its i-th row, in `steps`
// steps, and a tile prefetches PREFETCHES lines at each step.
//
// This panel's rows have been unpacked into scratch memory, so the code that multiplies it knows no format.
template <class Fragment>
struct UnpackedPanel {
  struct Decoder {
    static constexpr int PARTS = 1;

    const Fragment* fragments;

    TG_INLINE Fragment fragment(u64 step, int) const { return fragments[step]; }
  };

  // This suffices for a byte a weight over two passes.
  static constexpr int PREFETCHES = pieces(Fragment::TILE_ROWS * Fragment::COLUMNS, 2 * 64);

  Fragment* fragments;
  int steps, first_row, rows;

  TG_INLINE Fragment* row(int index) const { return fragments + u64(index) * steps; }
  TG_INLINE Decoder decoder(int index) const { return {row(index)}; }
};

// This panel's rows are read where they are stored. For floats, widening them in each pass costs less than a copy.
template <class StoredDecoder>
struct StoredPanel {
  using Decoder = StoredDecoder;
  static constexpr int PREFETCHES = Decoder::Fragment::TILE_ROWS * Decoder::STEP_BYTES / 64;

  Matrix weights;
  int steps, first_row, rows;

  TG_INLINE Decoder decoder(int index) const { return Decoder(weights, first_row + index); }
};

// The last tile's spare rows repeat the panel's last row.
template <class Panel, int... ROW>
TG_INLINE auto tile_decoders(const Panel& panel, int first, std::integer_sequence<int, ROW...>) {
  return std::array{panel.decoder(smaller(first + ROW, panel.rows - 1))...};
}

// Multiplies the whole panel with TOKENS tokens, in register tiles of Fragment::TILE_ROWS rows.
template <class Fragment, int TOKENS, class Panel>
TG_NOINLINE void gemm_pass(Panel panel, const Input* inputs, float* const* outputs, Prefetcher prefetcher) {
  using Activations = typename Fragment::Activations;
  constexpr int ROWS = Fragment::TILE_ROWS, PARTS = Panel::Decoder::PARTS;
  constexpr int BLOCK_STEPS = COLUMN_BLOCK_BYTES / (TOKENS * PARTS * sizeof(Activations));
  static_assert(Fragment::PANEL_ROWS % ROWS == 0);
  const Activations* x[TOKENS];
  for (int token = 0; token < TOKENS; ++token) x[token] = Fragment::activations(inputs[token]);
  FloatQuad results[Fragment::PANEL_ROWS] = {};
  for (int begin = 0; begin < panel.steps; begin += BLOCK_STEPS) {
    const u64 end = smaller(begin + BLOCK_STEPS, panel.steps);
    for (int first = 0; first < panel.rows; first += ROWS) {
      const auto decoders = tile_decoders(panel, first, std::make_integer_sequence<int, ROWS>{});
      FloatVec sums[ROWS][PASS_TOKENS] = {};
      for (u64 step = begin; step < end; ++step) {
        prefetcher.advance(Panel::PREFETCHES);
        TG_UNROLL
        for (int part = 0; part < PARTS; ++part) {
          Fragment fragments[ROWS];
          TG_UNROLL
          for (int row = 0; row < ROWS; ++row) fragments[row] = decoders[row].fragment(step, part);
          TG_UNROLL
          for (int token = 0; token < TOKENS; ++token) {
            TG_UNROLL
            for (int row = 0; row < ROWS; ++row) {
              sums[row][token] = fragments[row].accumulate(sums[row][token], x[token][step * PARTS + part]);
            }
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

// Multiplies a panel with all the tokens. The rows of the weights lie `row_bytes` apart.
template <class Fragment, class Panel>
TG_INLINE void gemm_passes(const Matmul& matmul, const Panel& panel, u64 row_bytes) {
  const int passes = pieces(matmul.tokens, PASS_TOKENS);
  const u64 row_prefetches = Panel::PREFETCHES * panel.steps;  // A tile makes so many along its rows.
  const u64 stride = smaller(64, pieces(Fragment::TILE_ROWS * row_bytes, passes * row_prefetches));
  Prefetcher prefetcher = {matmul.weights.data + (panel.first_row + panel.rows) * row_bytes, stride};
  for (int pass = 0; pass < passes; ++pass) {
    // The passes share the tokens evenly, because a pass with one token is bound by loading the panel.
    const int token = matmul.tokens * pass / passes;
    with_constant<PASS_TOKENS>(matmul.tokens * (pass + 1) / passes - token, [&](auto tokens) {
      gemm_pass<Fragment, tokens()>(panel, matmul.inputs + token, matmul.outputs + token, prefetcher);
    });
    prefetcher.next += stride * row_prefetches * pieces(panel.rows, Fragment::TILE_ROWS);
  }
}

template <class Fragment>
TG_NOINLINE void gemm_unpacked(const Matmul& matmul, int first_row, int end_row, u8* scratch, u64 row_bytes,
                               void (*unpack)(Matrix, int row, Fragment*)) {
  const int steps = pieces(matmul.weights.columns, Fragment::COLUMNS);
  for (int start = first_row; start < end_row; start += Fragment::PANEL_ROWS) {
    const int rows = smaller(Fragment::PANEL_ROWS, end_row - start);
    const UnpackedPanel<Fragment> panel = {reinterpret_cast<Fragment*>(scratch), steps, start, rows};
    for (int row = 0; row < rows; ++row) unpack(matmul.weights, start + row, panel.row(row));
    gemm_passes<Fragment>(matmul, panel, row_bytes);
  }
}

template <class Decoder>
TG_NOINLINE void gemm_stored(const Matmul& matmul, int first_row, int end_row) {
  using Fragment = typename Decoder::Fragment;
  const int steps = matmul.weights.columns / Decoder::STEP_COLUMNS;
  const int panel_rows = matmul.tokens <= PASS_TOKENS ? ONE_PASS_ROWS : Fragment::PANEL_ROWS;
  for (int start = first_row; start < end_row; start += panel_rows) {
    const StoredPanel<Decoder> panel = {matmul.weights, steps, start, smaller(panel_rows, end_row - start)};
    gemm_passes<Fragment>(matmul, panel, Decoder::row_bytes(matmul.weights));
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
      decoder.prefetch(step);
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
  const bool has_whole_steps = matmul.weights.columns % Decoder::STEP_COLUMNS == 0;
  if constexpr (!HAS_CODES<Format> && SHUFFLES_ARE_FAST) {  // Without them, widening in each pass is slow.
    using Stored = typename Decoder::Stored;
    static_assert(Stored::STEP_COLUMNS == Decoder::STEP_COLUMNS);
    if (has_whole_steps && matmul.tokens <= Stored::MAX_TOKENS) return gemm_stored<Stored>(matmul, first_row, end_row);
  } else if constexpr (HAS_CODES<Format> && SHUFFLES_ARE_FAST) {
    if constexpr (GAINS_BY_TRANSPOSING<Format>) {
      if (has_whole_steps && matmul.tokens >= SliceDecoder<Format>::MIN_TOKENS) {
        return transposed_gemm<SliceDecoder<Format>>(matmul, first_row, end_row);
      }
    }
    const bool fits_cache = matmul.tokens * quantized_bytes(matmul.weights.columns) <= GEMV_ACTIVATION_BYTES;
    if (has_whole_steps && matmul.tokens <= (fits_cache ? MAX_GEMV_TOKENS : PASS_TOKENS)) {
      return with_constant<MAX_GEMV_TOKENS>(matmul.tokens,
                                            [&](auto tokens) { gemv<Decoder, tokens()>(matmul, first_row, end_row); });
    }
  }
  gemm_unpacked(matmul, first_row, end_row, panel, Decoder::row_bytes(matmul.weights), unpack_row<Format>);
}

}  // namespace
}  // namespace tg
