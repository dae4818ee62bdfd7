// Formats whose weights are floating-point numbers.
#pragma once

#include "bits.h"

namespace tg {

struct F32 {
  static constexpr int ID = 0;

  static TG_INLINE Floats read(Matrix m, int row, int column) {
    const u8* source = m.data + 4 * index_of(m, row, column);
    Floats weights;
    TG_UNROLL
    for (int part = 0; part < 4; ++part) {
      const Four<float> four = load<Four<float>>(source + 16 * part);
      TG_UNROLL
      for (int i = 0; i < 4; ++i) weights.values[4 * part + i] = four.at[i];
    }
    return weights;
  }
};

struct F16 {
  static constexpr int ID = 1;

  static TG_INLINE Floats read(Matrix m, int row, int column) {
    const u8* source = m.data + 2 * index_of(m, row, column);
    Floats weights;
    TG_UNROLL
    for (int part = 0; part < 2; ++part) {
      const Four<u32> pairs = load<Four<u32>>(source + 16 * part);
      TG_UNROLL
      for (int i = 0; i < 4; ++i) {
        weights.values[8 * part + 2 * i] = float_from_f16(u16(pairs.at[i]));
        weights.values[8 * part + 2 * i + 1] = float_from_f16(u16(pairs.at[i] >> 16));
      }
    }
    return weights;
  }
};

struct BF16 {
  static constexpr int ID = 30;

  static TG_INLINE Floats read(Matrix m, int row, int column) {
    const u8* source = m.data + 2 * index_of(m, row, column);
    Floats weights;
    TG_UNROLL
    for (int part = 0; part < 2; ++part) {
      const Four<u32> pairs = load<Four<u32>>(source + 16 * part);
      TG_UNROLL
      for (int i = 0; i < 4; ++i) {
        weights.values[8 * part + 2 * i] = float_from_bits(pairs.at[i] << 16);
        weights.values[8 * part + 2 * i + 1] = float_from_bits(pairs.at[i] & 0xffff0000);
      }
    }
    return weights;
  }
};

// E4M3 weights, then an F32 scale for each block of 128 x 128.
struct FP8_BLOCK {
  static constexpr int ID = 100;

  static TG_INLINE float scale_at(Matrix m, int row, int column) {
    const u32 block = u32(row) / 128 * ((u32(m.columns) + 127) / 128) + u32(column) / 128;
    return load<float>(m.data + index_of(m, m.rows, 0) + 4 * block);
  }

  static TG_INLINE Floats read(Matrix m, int row, int column) {
    const Four<u32> bytes = load<Four<u32>>(m.data + index_of(m, row, column));
    const float scale = scale_at(m, row, column) * E4M3_OVER_F16;
    Floats weights;
    TG_UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 even = f16_pair_from_e4m3(bytes.at[i]), odd = f16_pair_from_e4m3(bytes.at[i] >> 8);
      weights.values[4 * i] = scale * float_from_f16(u16(even));
      weights.values[4 * i + 1] = scale * float_from_f16(u16(odd));
      weights.values[4 * i + 2] = scale * float_from_f16(u16(even >> 16));
      weights.values[4 * i + 3] = scale * float_from_f16(u16(odd >> 16));
    }
    return weights;
  }
};

}  // namespace tg
