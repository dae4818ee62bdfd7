// This header unpacks a row of weights into fragments (see fragments.h) with SIMD code, one RowDecoder for each format.
// A decoder advances along its row in steps: one super-block of 256 columns for quantized formats, and 64 columns for
// floats. What is left of a row after its last whole step is unpacked by the format's scalar `read` instead. The IQ1 to
// IQ3 formats are in iq_row_decoders.h, and floats in float_row_decoders.h.
//
// A step has PARTS fragments. `fragment(step, part)` is called from unrolled loops, so whatever depends only on `part`
// and the SIMD lane is a constant.
#pragma once

#include "quant/csrc/all.h"
#include "fragments.h"

namespace tg {
namespace {

// This distance covers the latency of memory at one core's part of the bandwidth.
constexpr u64 PREFETCH_BYTES = 4096;

template <class Format>
struct RowDecoder;

template <class Format>
using FragmentOf = typename RowDecoder<Format>::Fragment;

template <class FragmentType, int COLUMNS, int BYTES>
struct DecoderBase {
  using Fragment = FragmentType;
  static constexpr int STEP_COLUMNS = COLUMNS, STEP_BYTES = BYTES, PARTS = COLUMNS / Fragment::COLUMNS;

  const u8* start;

  static TG_INLINE u64 row_bytes(Matrix m) { return u64(m.columns) * BYTES / COLUMNS; }
  TG_INLINE DecoderBase(Matrix m, int row) : start(m.data + row * row_bytes(m)) {}
  TG_INLINE const u8* bytes_at(u64 step) const { return start + step * BYTES; }

  // This is called before each step's fragments, for the formats that work ahead.
  TG_INLINE void prepare(u64) const {}

  // This prefetches into the L2 cache, which can wait for more lines at once than the L1.
  TG_INLINE void prefetch(u64 step) const {
    TG_UNROLL
    for (int line = 0; line < BYTES; line += 64) __builtin_prefetch(bytes_at(step) + PREFETCH_BYTES + line, 0, 2);
  }
};

template <Range RANGE, int BYTES>
using CodeDecoder = DecoderBase<CodeFragment<RANGE>, 256, BYTES>;

// A step has 16 groups of 16 columns, and four quarters of 64. These return the group that each lane of a fragment
// holds, and the quarter that a quad (four lanes) covers.
TG_INLINE WordVec groups_of(int part) { return lane_numbers() + u32(part * LANES); }
TG_INLINE u32 quarter_of(int part, u32 quad) { return part * (LANES / 4) + quad; }

// Each quad is the 16 bytes at `address(quarter)`.
template <class Address>
TG_INLINE WordVec load_quarters(int part, Address address) {
  return load_quads([&](u32 quad) TG_LAMBDA { return address(quarter_of(part, quad)); });
}

TG_INLINE WordVec load_quarters(int part, const u8* first, int stride) {
  return load_quarters(part, [&](u32 quarter) TG_LAMBDA { return first + stride * quarter; });
}

// Each lane gets the entry of `table` that it names.
TG_INLINE WordVec bytes_by_lane(Quad table, WordVec index) { return shuffle_bytes(repeat(table), index + 0x80808000); }
TG_INLINE WordVec halves_by_lane(Quad table, WordVec index) {
  return shuffle_bytes(repeat(table), index * 0x0202 + 0x80800100);
}

// `group(i)` holds, in each quad, the 16 codes of the i-th group of that quad's quarter.
template <Range RANGE, class Group>
TG_INLINE CodeFragment<RANGE> make_fragment(Group group, FloatVec scale, FloatVec offset = FloatVec{}) {
  CodeFragment<RANGE> fragment = {{group(0), group(1), group(2), group(3)}, scale, offset};
  transpose(fragment.codes);
  if constexpr (RANGE == Range::SIGNED) fragment.add_bias();
  return fragment;
}

// Returns the i-th group of each quarter, from 2-bit fields that are placed as Q2_K's codes are, moved to bit PLACE.
template <int PLACE = 0>
TG_INLINE WordVec two_bit_fields(const u8* packed, int part, int i) {
  const auto address = [&](u32 quarter) TG_LAMBDA { return packed + 32 * (quarter / 2) + 16 * (i % 2); };
  const WordVec words = load_quarters(part, address) >> (groups_of(part) & 4);
  const int shift = PLACE - (i & 2);
  return (shift < 0 ? words >> -shift : words << shift) & (3 << PLACE) * EACH_BYTE;
}

// Returns word i of each lane's group, from 32 bytes of single bits, of which bit r belongs to the r-th 32 weights.
TG_INLINE WordVec one_bit_fields(const u8* packed, int part, int i) {
  const WordVec even = repeat(load<Quad>(packed)), odd = repeat(load<Quad>(packed + 16));
  const WordVec zipped = i < 2 ? zip_low(even, odd) : zip_high(even, odd);
  const WordVec words = i % 2 == 0 ? pick_lanes<0, 1, 0, 1>(zipped, zipped) : pick_lanes<2, 3, 2, 3>(zipped, zipped);
  return fields<1>(words >> groups_of(part) / 2, 0);
}

// Unpacks the `SubBlockScales` that Q4_K and Q5_K start with, and their nibbles.
template <Range RANGE>
TG_INLINE CodeFragment<RANGE> sub_block_fragment(const u8* block, const u8* nibbles, int part) {
  const WordVec header = repeat(load<Quad>(block));
  const WordVec low = pick_lanes<1, 3, 2, 3>(header, header) >> (lane_numbers() % 4 / 3 * 4);
  const WordVec high = pick_lanes<1, 1, 2, 2>(header, header) >> (lane_numbers() % 2 * 2);
  const WordVec table = (low & 0x0f * EACH_BYTE) | (high & 0x30 * EACH_BYTE);  // 8 scales, and then 8 minimums
  const auto entries = [&](u32 first) TG_LAMBDA {
    return to_float_vec(IntVec(shuffle_bytes(table, groups_of(part) / 2 + first + 0x80808000)));
  };
  CodeFragment<RANGE> fragment = {{}, repeat_f16(block) * entries(0), -repeat_f16(block + 2) * entries(8)};
  const WordVec even = load_quarters(part, nibbles, 32), odd = load_quarters(part, nibbles + 16, 32);
  TG_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const WordVec zipped = i == 0 ? zip_low(even, odd) : zip_high(even, odd);
    fragment.codes[i] = pick_lanes<0, 1, 0, 1>(fields<4>(zipped, 0), fields<4>(zipped, 4));
    fragment.codes[i + 1] = pick_lanes<2, 3, 2, 3>(fields<4>(zipped, 0), fields<4>(zipped, 4));
  }
  return fragment;
}

template <>
struct RowDecoder<Q2_K> : CodeDecoder<Range::FIVE_BITS, Q2_K::BLOCK_BYTES> {
  using DecoderBase::DecoderBase;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const IntVec nibbles = load_i8s(block + part * LANES);
    return make_fragment<Range::FIVE_BITS>([&](int i) TG_LAMBDA { return two_bit_fields(block + 16, part, i); },
                                           repeat_f16(block + 80) * to_float_vec(nibbles & 15),
                                           -repeat_f16(block + 82) * to_float_vec(nibbles >> 4 & 15));
  }
};

template <>
struct RowDecoder<Q3_K> : CodeDecoder<Range::FIVE_BITS, Q3_K::BLOCK_BYTES> {
  using DecoderBase::DecoderBase;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const Quad tail = load<Quad>(block + 94);
    const WordVec group = groups_of(part);
    const WordVec low = bytes_by_lane(tail, 2 + group % 8) >> 4 * (group / 8) & 15;
    const WordVec high = bytes_by_lane(tail, 10 + group % 4) >> 2 * (group / 4) & 3;
    const FloatVec scale = repeat_f16(block + 108) * to_float_vec(IntVec(low | high << 4) - 32);
    Fragment fragment = make_fragment<Range::FIVE_BITS>(
        [&](int i) TG_LAMBDA { return two_bit_fields(block + 32, part, i); }, scale, -4.0f * scale);
    TG_UNROLL
    for (int i = 0; i < 4; ++i) fragment.codes[i] |= one_bit_fields(block, part, i) << 2;
    return fragment;
  }
};

template <>
struct RowDecoder<Q4_K> : CodeDecoder<Range::FOUR_BITS, Q4_K::BLOCK_BYTES> {
  using DecoderBase::DecoderBase;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    return sub_block_fragment<Range::FOUR_BITS>(bytes_at(step), bytes_at(step) + 16, part);
  }
};

template <>
struct RowDecoder<Q5_K> : CodeDecoder<Range::FIVE_BITS, Q5_K::BLOCK_BYTES> {
  using DecoderBase::DecoderBase;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* block = bytes_at(step);
    Fragment fragment = sub_block_fragment<Range::FIVE_BITS>(block, block + 48, part);
    TG_UNROLL
    for (int i = 0; i < 4; ++i) fragment.codes[i] |= one_bit_fields(block + 16, part, i) << 4;
    return fragment;
  }
};

template <>
struct RowDecoder<Q6_K> : CodeDecoder<Range::SIX_BITS, Q6_K::BLOCK_BYTES> {
  using DecoderBase::DecoderBase;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const FloatVec scale = repeat_f16(block + 208) * to_float_vec(load_i8s(block + 192 + part * LANES));
    const auto group = [&](int i) TG_LAMBDA {
      const WordVec low =
          load_quarters(part, [&](u32 quarter) TG_LAMBDA { return block + 64 * (quarter / 2) + 16 * i; });
      return fields<4>(low >> (groups_of(part) & 4), 0) | two_bit_fields<4>(block + 128, part, i);
    };
    return make_fragment<Range::SIX_BITS>(group, scale, -32.0f * scale);
  }
};

// Loads the F16 scale at the start of each of a step's eight blocks of 32 weights.
TG_INLINE FloatVec small_block_scales(const u8* blocks, int block_bytes, int part) {
  typedef u16 Halves __attribute__((vector_size(16)));
  Halves scales = {};
  TG_UNROLL
  for (int i = 0; i < LANES / 2; ++i) scales[i] = load<u16>(blocks + block_bytes * (part * LANES / 2 + i));
  return floats_from_f16(halves_by_lane(Quad(scales), lane_numbers() / 2));
}

template <>
struct RowDecoder<Q8_0> : CodeDecoder<Range::SIGNED, 8 * Q8_0::BLOCK_BYTES> {
  using DecoderBase::DecoderBase;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    constexpr int BLOCK = Q8_0::BLOCK_BYTES;
    const u8* blocks = bytes_at(step);
    return make_fragment<Range::SIGNED>(
        [&](int i) TG_LAMBDA { return load_quarters(part, blocks + BLOCK * (i / 2) + 2 + 16 * (i % 2), 2 * BLOCK); },
        small_block_scales(blocks, BLOCK, part));
  }
};

// Unpacks sets of 16 bytes that lie `stride` apart, and hold one group in their low nibbles and the next in their high
// ones. Moving the words before the nibbles are split saves shuffles.
template <Range RANGE>
TG_INLINE CodeFragment<RANGE> halved_nibbles(const u8* first, int stride, int part, FloatVec scale,
                                             FloatVec offset = FloatVec{}) {
  CodeFragment<RANGE> fragment = {{}, scale, offset};
  const WordVec even = load_quarters(part, first, 2 * stride), odd = load_quarters(part, first + stride, 2 * stride);
  TG_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const WordVec zipped = i == 0 ? zip_low(even, odd) : zip_high(even, odd);
    fragment.codes[i] = zip_low(fields<4>(zipped, 0), fields<4>(zipped, 4));
    fragment.codes[i + 1] = zip_high(fields<4>(zipped, 0), fields<4>(zipped, 4));
  }
  return fragment;
}

// Replaces each nibble with the entry of `table` that it names.
template <Range RANGE>
TG_INLINE CodeFragment<RANGE> looked_up(Four<u32> table, CodeFragment<RANGE> fragment) {
  const WordVec entries = repeat(Quad{table.at[0], table.at[1], table.at[2], table.at[3]});
  TG_UNROLL
  for (WordVec& words : fragment.codes) words = shuffle_bytes(entries, words);
  if constexpr (RANGE == Range::SIGNED) fragment.add_bias();
  return fragment;
}

// Each lane gets the word at one place of its own block of 32 weights. The block must hold 16 bytes from there.
TG_INLINE WordVec small_block_words(const u8* first, int block_bytes, int part) {
  const WordVec assignments =
      zip_low(load_quarters(part, first, 2 * block_bytes), load_quarters(part, first + block_bytes, 2 * block_bytes));
  return zip_low(assignments, assignments);
}

template <int BITS>
constexpr Range RANGE_OF = BITS == 4 ? Range::FOUR_BITS : Range::FIVE_BITS;

// Unpacks blocks that end with their fifth bits, if BITS is 5, and then their nibbles.
template <int BLOCK_BYTES, int BITS>
TG_INLINE CodeFragment<RANGE_OF<BITS>> small_block_fragment(const u8* blocks, int part, FloatVec scale,
                                                            FloatVec offset) {
  const u8* nibbles = blocks + BLOCK_BYTES - 16;
  auto fragment = halved_nibbles<RANGE_OF<BITS>>(nibbles, BLOCK_BYTES, part, scale, offset);
  if constexpr (BITS == 5) {
    typedef u8 Bytes __attribute__((vector_size(4 * LANES)));
    const WordVec high = small_block_words(nibbles - 4, BLOCK_BYTES, part);
    TG_UNROLL
    for (int i = 0; i < 4; ++i) {
      // Each byte gets a copy of the byte that holds its fifth bit, and tests that bit.
      const WordVec copies = shuffle_bytes(high, (lane_numbers() % 4 * 4 + lane_numbers() % 2 * 2 + i / 2) * EACH_BYTE);
      const WordVec bits = WordVec{} + (0x08040201u << 4 * (i % 2));
      fragment.codes[i] |= WordVec(Bytes(copies & bits) == Bytes(bits)) & 16 * EACH_BYTE;
    }
  }
  return fragment;
}

template <int BLOCK_BYTES, int BITS>
struct CentredDecoder : CodeDecoder<RANGE_OF<BITS>, 8 * BLOCK_BYTES> {
  using CentredDecoder::DecoderBase::DecoderBase;

  TG_INLINE CodeFragment<RANGE_OF<BITS>> fragment(u64 step, int part) const {
    const u8* blocks = this->bytes_at(step);
    const FloatVec scale = small_block_scales(blocks, BLOCK_BYTES, part);
    return small_block_fragment<BLOCK_BYTES, BITS>(blocks, part, scale, -float(1 << (BITS - 1)) * scale);
  }
};

template <>
struct RowDecoder<Q4_0> : CentredDecoder<Q4_0::BLOCK_BYTES, 4> {
  using CentredDecoder::CentredDecoder;
};

template <>
struct RowDecoder<Q5_0> : CentredDecoder<Q5_0::BLOCK_BYTES, 5> {
  using CentredDecoder::CentredDecoder;
};

template <int BLOCK_BYTES, int BITS>
struct MinimumDecoder : CodeDecoder<RANGE_OF<BITS>, 8 * BLOCK_BYTES> {
  using MinimumDecoder::DecoderBase::DecoderBase;

  TG_INLINE CodeFragment<RANGE_OF<BITS>> fragment(u64 step, int part) const {
    const u8* blocks = this->bytes_at(step);
    const WordVec halves = small_block_words(blocks, BLOCK_BYTES, part);
    const FloatVec scale = floats_from_f16(halves & 0xffff), minimum = floats_from_f16(halves >> 16);
    return small_block_fragment<BLOCK_BYTES, BITS>(blocks, part, scale, minimum);
  }
};

template <>
struct RowDecoder<Q4_1> : MinimumDecoder<Q4_1::BLOCK_BYTES, 4> {
  using MinimumDecoder::MinimumDecoder;
};

template <>
struct RowDecoder<Q5_1> : MinimumDecoder<Q5_1::BLOCK_BYTES, 5> {
  using MinimumDecoder::MinimumDecoder;
};

template <>
struct RowDecoder<MXFP4> : CodeDecoder<Range::FIVE_BITS, 8 * MXFP4::BLOCK_BYTES> {
  using DecoderBase::DecoderBase;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* blocks = bytes_at(step);
    const FloatVec scale = FloatVec(MXFP4::scale_bits(small_block_words(blocks, MXFP4::BLOCK_BYTES, part) & 0xff));
    return looked_up(e2m1_codes(),
                     halved_nibbles<Range::FIVE_BITS>(blocks + 1, MXFP4::BLOCK_BYTES, part, scale, -16.0f * scale));
  }
};

template <>
struct RowDecoder<IQ4_NL> : CodeDecoder<Range::SIGNED, 8 * IQ4_NL::BLOCK_BYTES> {
  using DecoderBase::DecoderBase;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* blocks = bytes_at(step);
    const FloatVec scale = small_block_scales(blocks, IQ4_NL::BLOCK_BYTES, part);
    return looked_up(iq4_values(), halved_nibbles<Range::SIGNED>(blocks + 2, IQ4_NL::BLOCK_BYTES, part, scale));
  }
};

template <>
struct RowDecoder<IQ4_XS> : CodeDecoder<Range::SIGNED, IQ4_XS::BLOCK_BYTES> {
  using DecoderBase::DecoderBase;

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const WordVec sub_block = groups_of(part) / 2;
    const WordVec low = load<u32>(block + 4) >> 4 * sub_block & 15, high = load<u32>(block) >> (16 + 2 * sub_block) & 3;
    const FloatVec scale = repeat_f16(block) * to_float_vec(IntVec(low | high << 4) - 32);
    return looked_up(iq4_values(), halved_nibbles<Range::SIGNED>(block + 8, 16, part, scale));
  }
};

template <>
struct RowDecoder<Q8_PLANES> : CodeDecoder<Range::SIGNED, 256> {
  const u8* scales;

  TG_INLINE RowDecoder(Matrix m, int row) : DecoderBase(m, row), scales(Q8_PLANES::scale_at(m, row, 0)) {}

  TG_INLINE Fragment fragment(u64 step, int part) const {
    return make_fragment<Range::SIGNED>(
        [&](int i) TG_LAMBDA { return load_quarters(part, bytes_at(step) + 16 * i, 64); },
        floats_from_f16(halves_by_lane(load<Quad>(scales + 16 * step), groups_of(part) / 2)));
  }
};

// Unpacks nibbles in plain order. Each word of codes comes from two bytes, which are moved into place before they are
// split.
template <Range RANGE>
TG_INLINE CodeFragment<RANGE> plain_nibbles(const u8* packed, int part, FloatVec scale, FloatVec offset) {
  CodeFragment<RANGE> fragment = {{}, scale, offset};
  const WordVec by_word = repeat(Quad{0x09080100, 0x0b0a0302, 0x0d0c0504, 0x0f0e0706});
  const WordVec first = shuffle_bytes(load_quarters(part, packed, 32), by_word);
  const WordVec second = shuffle_bytes(load_quarters(part, packed + 16, 32), by_word);
  TG_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const WordVec zipped = i == 0 ? zip_low(first, second) : zip_high(first, second);
    fragment.codes[i] = zip_low_bytes(fields<4>(zipped, 0), fields<4>(zipped, 4));
    fragment.codes[i + 1] = zip_high_bytes(fields<4>(zipped, 0), fields<4>(zipped, 4));
  }
  return fragment;
}

// Returns each lane's scale, from a row that has one for each GROUP columns.
template <u32 GROUP>
TG_INLINE FloatVec bf16_scales(const u8* scales, u64 step, int part) {
  constexpr int STEP_BYTES = 2 * 256 / GROUP;
  Quad table = {};
  __builtin_memcpy(&table, scales + STEP_BYTES * step, STEP_BYTES);
  return FloatVec(halves_by_lane(table, groups_of(part) / (GROUP / 16)) << 16);
}

template <>
struct RowDecoder<INT8_G128> : CodeDecoder<Range::SIGNED, 256> {
  const u8* scales;

  TG_INLINE RowDecoder(Matrix m, int row) : DecoderBase(m, row), scales(INT8_G128::scale_at(m, row, 0)) {}

  TG_INLINE Fragment fragment(u64 step, int part) const {
    return make_fragment<Range::SIGNED>(
        [&](int i) TG_LAMBDA { return load_quarters(part, bytes_at(step) + 16 * i, 64) ^ 0x80 * EACH_BYTE; },
        bf16_scales<128>(scales, step, part));
  }
};

template <u32 GROUP>
struct Int4Decoder : CodeDecoder<Range::FOUR_BITS, 128> {
  const u8* scales;

  TG_INLINE Int4Decoder(Matrix m, int row) : DecoderBase(m, row), scales(Int4<GROUP>::scale_at(m, row, 0)) {}

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const FloatVec scale = bf16_scales<GROUP>(scales, step, part);
    return plain_nibbles<Range::FOUR_BITS>(bytes_at(step), part, scale, -8.0f * scale);
  }
};

template <>
struct RowDecoder<INT4_G32> : Int4Decoder<32> {
  using Int4Decoder::Int4Decoder;
};

template <>
struct RowDecoder<INT4_G128> : Int4Decoder<128> {
  using Int4Decoder::Int4Decoder;
};

template <>
struct RowDecoder<NVFP4> : CodeDecoder<Range::FIVE_BITS, 128> {
  const u8* scales;
  float unit;

  TG_INLINE RowDecoder(Matrix m, int row)
      : DecoderBase(m, row), scales(NVFP4::scale_at(m, row, 0)), unit(NVFP4::scale_unit(m)) {}

  TG_INLINE Fragment fragment(u64 step, int part) const {
    const FloatVec scale = unit * load_e4m3s(scales + 16 * step + part * LANES);
    return looked_up(e2m1_codes(), plain_nibbles<Range::FIVE_BITS>(bytes_at(step), part, scale, -16.0f * scale));
  }
};

}  // namespace
}  // namespace tg
