// This header holds the row decoders of the IQ1, IQ2 and IQ3 formats, whose weights are indices into a grid. They find
// each group's indices, signs and scale, and grids.h looks the points up.
#pragma once

#include "grids.h"
#include "row_decoders.h"

namespace tg {
namespace {

typedef u16 HalfVec __attribute__((vector_size(4 * LANES)));

// Multiplies each half of a lane on its own, which is how AVX2 shifts them by different amounts. Even lanes take their
// two factors from `even`, and odd lanes from `odd`.
TG_INLINE WordVec multiply_halves(WordVec lanes, u32 even, u32 odd) {
  return WordVec(HalfVec(lanes) * HalfVec((lane_numbers() % 2) * (odd - even) + even));
}

TG_INLINE WordVec multiply_halves(WordVec lanes, u32 factors) { return multiply_halves(lanes, factors, factors); }

// Both halves of each lane get the byte of its quad of `table` that it names.
TG_INLINE WordVec byte_in_both_halves(WordVec table, WordVec index) {
  return shuffle_bytes(table, index * 0x10001 + 0x80008000);
}

// A group's 16 signs are bytes 0 and `second_byte` of its lane.
struct Signs {
  WordVec lanes;
  u32 second_byte;

  // Moves the first (`half` 0) or the last 8 signs to SIGN_BITS, in the order of a point's keys. Each 16 bits take four
  // of them, and a multiplication makes the two shifted copies that put those in place.
  TG_INLINE WordVec in_keys(int half) const {
    const WordVec twice = byte_in_both_halves(lanes, lane_numbers() % 4 * 4 + half * second_byte);
    return multiply_halves(twice & 0x00cc0033, 0x00810204) & SIGN_BITS;
  }
};

TG_INLINE Signs plain_signs(const u8* signs, int part) { return {load_u16s(signs + 2 * LANES * part), 1}; }

// Each half of a lane has 7 signs as its top bits, and gets the eighth that makes their number even.
TG_INLINE Signs with_parities(WordVec halves) {
  const HalfVec signs = HalfVec(halves) >> 9;
  const WordVec is_odd = repeat(Quad{0x00808000, 0x80000080, 0x80000080, 0x00808000});
  return {WordVec(signs) | shuffle_bytes(is_odd, low_nibbles(WordVec(signs ^ signs >> 4))), 2};
}

// Takes a group's signs from the word of four 7-bit sign sets that two groups share, and that both their lanes hold.
TG_INLINE Signs shared_signs(WordVec extras) {
  const WordVec around = shuffle_bytes(extras, repeat(Quad{0x01000100, 0x03020201, 0x09080908, 0x0b0a0a09}));
  return with_parities(multiply_halves(around, 0x00040200, 0x00100008));
}

// The scales within a block are odd numbers. `doubled` holds all their bits but the lowest, which is arbitrary.
TG_INLINE FloatVec odd_scales(WordVec doubled) { return to_float_vec(IntVec(doubled | 1)); }

// Returns each group's scale, from the 16 nibbles before `end`.
TG_INLINE FloatVec nibble_scales(const u8* end, int part) {
  const WordVec group = groups_of(part);
  const WordVec second_bytes = shuffle_bytes(repeat(load<Quad>(end - 16)), (8 + group / 2) * 0x100 + 0x80800080);
  return odd_scales(second_bytes >> (7 + 4 * (group % 2)) & 30);
}

// Unpacks two points of 8 keys for each group.
template <Range RANGE>
TG_INLINE CodeFragment<RANGE> from_keys(Four<u32> codes, WordVec first, WordVec second, FloatVec scale, float centre) {
  return looked_up<RANGE>(codes,
                          {{low_nibbles(first), low_nibbles(first >> 4), low_nibbles(second), low_nibbles(second >> 4)},
                           scale,
                           -centre * scale});
}

// This is the base of the IQ2 and IQ3 decoders. The scales that they pass include UNIT.
template <class Format, const auto& GRID>
struct GridDecoder : CodeDecoder<PACKED<GRID>.range(), Format::BLOCK_BYTES> {
  using GridDecoder::DecoderBase::DecoderBase;
  static constexpr Range RANGE = PACKED<GRID>.range();
  static constexpr const u32* POINTS = PACKED<GRID>.words;
  static constexpr float UNIT = PACKED<GRID>.unit, CENTRE = PACKED<GRID>.centre;

  static TG_INLINE CodeFragment<RANGE> signed_fragment(PointVecs<2> points, Signs signs, FloatVec scale) {
    return from_keys<RANGE>(load<Four<u32>>(PACKED<GRID>.codes), points.at[0] | signs.in_keys(0),
                            points.at[1] | signs.in_keys(1), scale, CENTRE);
  }

  static TG_INLINE CodeFragment<RANGE> signed_fragment(PointVecs<4> points, Signs signs, FloatVec scale) {
    const auto keys = [&](int i) TG_LAMBDA { return points.at[i] | low_nibbles(signs.in_keys(i / 2) >> 4 * (i % 2)); };
    return looked_up<RANGE>(load<Four<u32>>(PACKED<GRID>.codes),
                            {{keys(0), keys(1), keys(2), keys(3)}, scale, -CENTRE * scale});
  }
};

// Some formats store the high bits of their indices apart from the low bytes. This puts them together with SIMD code,
// for many steps at a time, because a look-up would wait for an index that has only just been stored.
// `RowDecoder<Format>::indices` returns a group's two indices as the halves of its lane.
template <class Format, class Base>
struct SplitIndexDecoder : Base {
  static constexpr u64 STEPS_AHEAD = 16;

  u64 steps;
  WordVec joined[STEPS_AHEAD][Base::PARTS];

  TG_INLINE SplitIndexDecoder(Matrix m, int row) : Base(m, row), steps(m.columns / Base::STEP_COLUMNS) {}

  TG_INLINE void prepare(u64 step) {
    if (step % STEPS_AHEAD != 0) return;
    const u64 count = steps - step < STEPS_AHEAD ? steps - step : STEPS_AHEAD;
#pragma GCC unroll 1
    for (u64 ahead = 0; ahead < count; ++ahead) {
      TG_UNROLL
      for (int part = 0; part < Base::PARTS; ++part) {
        joined[ahead][part] = RowDecoder<Format>::indices(this->bytes_at(step + ahead), part);
      }
    }
  }

  TG_INLINE PointVecs<2> points(const u32* table, u64 step, int part) const {
    const u8* pairs = reinterpret_cast<const u8*>(&joined[step % STEPS_AHEAD][part]);
    return gather<2, 0xffff>(table, [&](u32 lane) TG_LAMBDA { return load<u32>(pairs + 4 * lane); });
  }
};

TG_INLINE WordVec low_index_bytes(const u8* bytes, int part) { return load_u8s_as_halves(bytes + 2 * LANES * part); }

template <class Format>
struct TernaryDecoder : SplitIndexDecoder<Format, CodeDecoder<Range::FIVE_BITS, Format::BLOCK_BYTES>> {
  using TernaryDecoder::SplitIndexDecoder::SplitIndexDecoder;

  // A lane's top bit in `is_lowered` says whether its first or its second point is lowered. That becomes SIGN_BIT of
  // the point's keys, and a table gives what `ternary_codes` computes.
  TG_INLINE CodeFragment<Range::FIVE_BITS> ternary_fragment(u64 step, int part, PointVecs<2> is_lowered,
                                                            FloatVec scale) const {
    const PointVecs<2> points = this->points(IQ1_GRID, step, part);
    const auto keys = [&](int i) TG_LAMBDA {
      return points.at[i] | (WordVec(IntVec(is_lowered.at[i]) >> 31) & SIGN_BITS);
    };
    const Four<u32> codes = {{ternary_codes(0x020100u, 0, 0u), ternary_codes(0x020100u, 0, 1u)}};
    return from_keys<Range::FIVE_BITS>(codes, keys(0), keys(1), scale, 16.0f);
  }
};

template <>
struct RowDecoder<IQ1_S> : TernaryDecoder<IQ1_S> {
  using TernaryDecoder::TernaryDecoder;

  // Both halves of a lane get the 16 bits that its group shares with a neighbour.
  static TG_INLINE WordVec shared_bits(const u8* block, int part) {
    return shuffle_bytes(repeat(load<Quad>(block + 34)), groups_of(part) / 2 * 2 * EACH_BYTE + 0x01000100);
  }

  static TG_INLINE WordVec indices(const u8* block, int part) {
    const WordVec high = multiply_halves(shared_bits(block, part) >> lane_numbers() % 2, 0x00200100, 0x00010008);
    return low_index_bytes(block + 2, part) | (high & 0x07000700);
  }

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const WordVec shared = shared_bits(block, part);
    return ternary_fragment(step, part, {shared, shared}, repeat_f16(block) * 0.125f * odd_scales(shared >> 11 & 14));
  }
};

template <>
struct RowDecoder<IQ1_M> : TernaryDecoder<IQ1_M> {
  using TernaryDecoder::TernaryDecoder;

  static TG_INLINE WordVec indices(const u8* block, int part) {
    const WordVec nibbles = byte_in_both_halves(repeat(load<Quad>(block + 32)), groups_of(part));
    return low_index_bytes(block, part) | (multiply_halves(nibbles, 0x00100100) & 0x07000700);
  }

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const WordVec group = groups_of(part), nibbles = WordVec(load_i8s(block + 32 + part * LANES));
    const WordVec scales = halves_by_lane(load<Quad>(block + 40), 4 + group / 4) << 1 >> 3 * (group % 4);
    return ternary_fragment(step, part, {nibbles << 28, nibbles}, IQ1_M::scale_unit(block) * odd_scales(scales & 14));
  }
};

template <>
struct RowDecoder<IQ2_XXS> : GridDecoder<IQ2_XXS, IQ2_XXS_GRID> {
  using GridDecoder::GridDecoder;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8 *block = bytes_at(step), *sub_blocks = block + 2 + 4 * LANES * part;
    const WordVec words = load<WordVec>(sub_blocks), extras = pick_lanes<1, 1, 3, 3>(words, words);
    const auto indices = [&](u32 lane) TG_LAMBDA { return load<u16>(sub_blocks + 8 * (lane / 2) + 2 * (lane % 2)); };
    return signed_fragment(gather<2, 0xff>(POINTS, indices), shared_signs(extras),
                           repeat_f16(block) * (UNIT / 8) * odd_scales(extras >> 27));
  }
};

template <>
struct RowDecoder<IQ2_XS> : GridDecoder<IQ2_XS, IQ2_XS_GRID> {
  using GridDecoder::GridDecoder;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8 *block = bytes_at(step), *pairs = block + 2 + 4 * LANES * part;
    const auto indices = [&](u32 lane) TG_LAMBDA { return load<u32>(pairs + 4 * lane) & 0x01ff01ff; };
    return signed_fragment(gather<2, 0xffff>(POINTS, indices), with_parities(load<WordVec>(pairs)),
                           repeat_f16(block) * (UNIT / 8) * nibble_scales(block + 74, part));
  }
};

template <>
struct RowDecoder<IQ2_S> : SplitIndexDecoder<IQ2_S, GridDecoder<IQ2_S, IQ2_S_GRID>> {
  using SplitIndexDecoder::SplitIndexDecoder;

  static TG_INLINE WordVec indices(const u8* block, int part) {
    const WordVec high = byte_in_both_halves(repeat(load<Quad>(block + 66)), groups_of(part) / 2);
    return low_index_bytes(block + 2, part) | (multiply_halves(high, 0x00400100, 0x00040010) & 0x03000300);
  }

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* block = bytes_at(step);
    return signed_fragment(points(POINTS, step, part), plain_signs(block + 34, part),
                           repeat_f16(block) * (UNIT / 8) * nibble_scales(block + 82, part));
  }
};

template <>
struct RowDecoder<IQ3_XXS> : GridDecoder<IQ3_XXS, IQ3_XXS_GRID> {
  using GridDecoder::GridDecoder;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const WordVec nearby = load_quarters(part, [&](u32 quarter) TG_LAMBDA { return block + 66 + 16 * (quarter / 2); });
    const WordVec extras = shuffle_bytes(nearby, groups_of(part) / 2 % 4 * 4 * EACH_BYTE + 0x03020100);
    return signed_fragment(short_points<IQ3_XXS_GRID>(block + 2 + 4 * LANES * part), shared_signs(extras),
                           repeat_f16(block) * (UNIT / 4) * odd_scales(extras >> 27));
  }
};

template <>
struct RowDecoder<IQ3_S> : GridDecoder<IQ3_S, IQ3_S_GRID> {
  using GridDecoder::GridDecoder;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const WordVec scales = load<u32>(block + 106) >> 4 * (groups_of(part) / 2) << 1;
    const u64 ninth_bits = load<u64>(block + 66 + LANES / 2 * part);
    return signed_fragment(short_points<IQ3_S_GRID>(block + 2 + 4 * LANES * part, ninth_bits),
                           plain_signs(block + 74, part), repeat_f16(block) * UNIT * odd_scales(scales & 30));
  }
};

}  // namespace
}  // namespace tg
