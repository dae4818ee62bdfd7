// This header holds the row decoders of the floating-point formats. Each names a decoder, `Stored`, with which up to
// MAX_TOKENS tokens are multiplied straight from the stored weights. For more, it pays to unpack the rows once.
#pragma once

#include "row_decoders.h"

namespace tg {
namespace {

template <class Format, int WEIGHT_BYTES>
struct FloatDecoder : DecoderBase<FloatFragment, 64, 64 * WEIGHT_BYTES> {
  using FloatDecoder::DecoderBase::DecoderBase;
  using Stored = RowDecoder<Format>;
  static constexpr int MAX_TOKENS = 32;

  TG_INLINE const u8* part_at(u64 step, int part) const { return this->bytes_at(step) + WEIGHT_BYTES * LANES * part; }
};

template <>
struct RowDecoder<F32> : FloatDecoder<F32, 4> {
  using FloatDecoder::FloatDecoder;
  TG_INLINE Fragment fragment(u64 step, int part) const { return {load<FloatVec>(part_at(step, part))}; }
};

template <>
struct RowDecoder<F16> : FloatDecoder<F16, 2> {
  using FloatDecoder::FloatDecoder;
  TG_INLINE Fragment fragment(u64 step, int part) const { return {load_f16s(part_at(step, part))}; }
};

template <>
struct RowDecoder<BF16> : FloatDecoder<BF16, 2> {
  using FloatDecoder::FloatDecoder;
  TG_INLINE Fragment fragment(u64 step, int part) const { return {FloatVec(load_u16s(part_at(step, part)) << 16)}; }
};

// This leaves the scale apart, so that it multiplies a sum of products and not each weight.
template <class Format>
struct StoredFp8Decoder : DecoderBase<ScaledFragment, 64, 64> {
  static constexpr int MAX_TOKENS = LANES == 8 ? 4 : 8;  // On AVX2, a second pass costs more than unpacking.

  Matrix matrix;
  int row;

  TG_INLINE StoredFp8Decoder(Matrix m, int row) : DecoderBase(m, row), matrix(m), row(row) {}

  TG_INLINE Fragment fragment(u64 step, int part) const {
    Fragment fragment = {{}, splat(Format::scale_at(matrix, row, step * STEP_COLUMNS)) * E4M3_OVER_F16};
    TG_UNROLL
    for (int i = 0; i < Fragment::VECTORS; i += 2) {
      load_e4m3s(bytes_at(step) + Fragment::COLUMNS * part + LANES * i, fragment.values[i], fragment.values[i + 1]);
    }
    return fragment;
  }
};

template <class Format>
struct Fp8Decoder : DecoderBase<FloatFragment, 64, 64> {
  using Stored = StoredFp8Decoder<Format>;

  Stored stored;

  TG_INLINE Fp8Decoder(Matrix m, int row) : DecoderBase(m, row), stored(m, row) {}

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const ScaledFragment wide = stored.fragment(step, part / ScaledFragment::VECTORS);
    return {wide.scale * wide.values[part % ScaledFragment::VECTORS]};
  }
};

template <>
struct RowDecoder<FP8_BLOCK> : Fp8Decoder<FP8_BLOCK> {
  using Fp8Decoder::Fp8Decoder;
};

template <>
struct RowDecoder<FP8_BLOCK_BF16> : Fp8Decoder<FP8_BLOCK_BF16> {
  using Fp8Decoder::Fp8Decoder;
};

template <>
struct RowDecoder<FP8_BLOCK_F16> : Fp8Decoder<FP8_BLOCK_F16> {
  using Fp8Decoder::Fp8Decoder;
};

}  // namespace
}  // namespace tg
