// A fragment is the part of a weight row that fills the SIMD registers for one iteration of a dot product, whatever the
// format. This header multiplies fragments with activations, as ggml's vec_dot functions do, and quantizes the
// activations to 8 bits for that.
//
// A fragment of codes gives each SIMD lane one group of 16 weights, as the GPU gives each thread one. Four byte dot
// products then leave a whole group's sum in its lane. So the scales cost one multiplication for each vector.
#pragma once

#include "kernels.h"
#include "quant/csrc/groups.h"
#include "simd/vectors.h"

namespace tg {
namespace {

// Activation i of lane g's group is scale[g] * (signed byte i % 4 of codes[i / 4][g]). An even group and the next one
// have the same scale, so that the transposed GEMM can sum 32 products as integers.
struct Q8Activations {
  WordVec codes[4];
  FloatVec scale;
  FloatVec sum;  // This sums the group after rounding, so that an offset cancels the mean of the codes exactly.
  // For each such pair of groups, the even lane holds the sum of both, and the odd lane holds ROUNDER * scale.
  FloatVec pairs;
};

// Lane g holds the `Codes` of group g.
template <Range CODE_RANGE>
struct CodeFragment {
  static constexpr Range RANGE = CODE_RANGE;
  static constexpr int COLUMNS = 16 * LANES;
  static constexpr int TILE_ROWS = REGISTERS / 16, PANEL_ROWS = CODE_PANEL_ROWS;
  // Formats with signed codes centre them, and need no offset unless the instruction set adds a bias.
  static constexpr bool HAS_OFFSET = RANGE != Range::SIGNED || SIGNED_BIAS != 0;

  WordVec codes[4];
  FloatVec scale, offset;

  using Activations = Q8Activations;
  static TG_INLINE const Activations* activations(const Input& input) {
    return reinterpret_cast<const Activations*>(input.quantized);
  }

  TG_INLINE FloatVec accumulate(FloatVec sums, const Q8Activations& x) const {
    Dots<RANGE> dots;
    TG_UNROLL
    for (int i = 0; i < 4; ++i) dots.add(codes[i], x.codes[i]);
    if constexpr (HAS_OFFSET) sums += offset * x.sum;
    return sums + to_float_vec(dots.whole()) * (scale * x.scale);
  }

  // Puts signed codes in the form that this instruction set's `Dots` takes.
  TG_INLINE void add_bias() {
    TG_UNROLL
    for (WordVec& words : codes) words ^= SIGNED_BIAS * EACH_BYTE;
    offset = -float(SIGNED_BIAS) * scale;
  }

  // Stores one group of a row. This writes through scalar pointers, because assigning to a vector's element would
  // rewrite the whole vector.
  static TG_INLINE void set_group(CodeFragment* row, u32 index, const Codes& group) {
    constexpr u32 BIAS = RANGE == Range::SIGNED ? SIGNED_BIAS : 0;
    CodeFragment& fragment = row[index / LANES];
    const u32 lane = index % LANES;
    TG_UNROLL
    for (int i = 0; i < 4; ++i) reinterpret_cast<u32*>(fragment.codes + i)[lane] = group.words[i] ^ BIAS * EACH_BYTE;
    reinterpret_cast<float*>(&fragment.scale)[lane] = group.scale;
    reinterpret_cast<float*>(&fragment.offset)[lane] = BIAS == 0 ? group.offset : -float(BIAS) * group.scale;
  }
};

struct FloatFragment {
  static constexpr int COLUMNS = LANES;
  static constexpr int TILE_ROWS = REGISTERS == 32 ? 6 : 3;
  // On AVX2, more rows of floats and the weights that follow them would not fit an L2 cache of 512 KiB.
  static constexpr int PANEL_ROWS = 4 * TILE_ROWS;

  FloatVec values;

  struct Activations {
    float values[LANES];
  };
  static TG_INLINE const Activations* activations(const Input& input) {
    return reinterpret_cast<const Activations*>(input.values);
  }

  TG_INLINE FloatVec accumulate(FloatVec sums, const Activations& x) const {
    return sums + values * load_floats(x.values);
  }

  static TG_INLINE void set_group(FloatFragment* row, u32 index, const Floats& group) {
    __builtin_memcpy(row + index * (16 / LANES), group.values, sizeof group.values);
  }
};

// These floats are still to be multiplied by their common scale.
struct ScaledFragment {
  static constexpr int VECTORS = 4, COLUMNS = VECTORS * LANES;
  static constexpr int TILE_ROWS = REGISTERS / 16, PANEL_ROWS = FLOAT_PANEL_ROWS;

  FloatVec values[VECTORS], scale;

  struct Activations {
    float values[VECTORS][LANES];
  };
  static TG_INLINE const Activations* activations(const Input& input) {
    return reinterpret_cast<const Activations*>(input.values);
  }

  TG_INLINE FloatVec accumulate(FloatVec sums, const Activations& x) const {
    FloatVec products = values[0] * load_floats(x.values[0]);
    TG_UNROLL
    for (int i = 1; i < VECTORS; ++i) products += values[i] * load_floats(x.values[i]);
    return sums + scale * products;
  }
};

// Swaps each even lane with the next one.
TG_INLINE FloatVec neighbours(FloatVec values) {
  return FloatVec(pick_lanes<1, 0, 3, 2>(WordVec(values), WordVec(values)));
}

TG_INLINE Q8Activations quantize_fragment(const float* values) {
  const u8* bytes = reinterpret_cast<const u8*>(values);
  WordVec by_lane[4][4];  // Entry [i / 4][i % 4] holds activation i of every group.
  FloatVec peak = {};
  for (int word = 0; word < 4; ++word) {
    TG_UNROLL
    for (int i = 0; i < 4; ++i) {
      by_lane[word][i] = load_quads([&](u32 quad) TG_LAMBDA { return bytes + 64 * (4 * quad + i) + 16 * word; });
    }
    transpose(by_lane[word]);
    for (WordVec value : by_lane[word]) peak = larger(peak, FloatVec(value & 0x7fffffff));
  }
  peak = larger(peak, neighbours(peak));

  Q8Activations fragment = {};
  const FloatVec inverse = 127.0f / larger(peak, splat(1e-30f));
  for (int word = 0; word < 4; ++word) {
    for (int i = 0; i < 4; ++i) {
      const FloatVec rounded = FloatVec(by_lane[word][i]) * inverse + ROUNDER;
      fragment.codes[word] |= (WordVec(rounded) & 0xff) << 8 * i;
      fragment.sum += rounded - ROUNDER;
    }
  }
  const FloatVec pair_sum = fragment.sum + neighbours(fragment.sum);
  const FloatVec scale = peak * (1.0f / 127) + 0.0f * pair_sum;  // The sum passes on a NaN, which `larger` may drop.
  fragment.scale = FloatVec(WordVec(scale) & ~3u);               // Two spare bits make its product with ROUNDER exact.
  fragment.sum *= fragment.scale;
  fragment.pairs = (lane_numbers() % 2 == 0 ? pair_sum : splat(ROUNDER)) * fragment.scale;
  return fragment;
}

void quantize(const float* values, int columns, u8* quantized) {
  constexpr int COLUMNS = 16 * LANES;
  auto* fragments = reinterpret_cast<Q8Activations*>(quantized);
  for (int column = 0; column < columns; column += COLUMNS) {
    const float* source = values + column;
    float last[COLUMNS];
    if (columns - column < COLUMNS) {
      for (int i = 0; i < COLUMNS; ++i) last[i] = column + i < columns ? source[i] : 0.0f;
      source = last;
    }
    *fragments++ = quantize_fragment(source);
  }
}

}  // namespace
}  // namespace tg
