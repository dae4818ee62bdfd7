// This header unpacks codes for transposed_gemm.h, which gives each SIMD lane a row of its own. A SliceDecoder reads
// LANES rows at once, in the same steps of 256 columns as the format's RowDecoder.
#pragma once

#include <type_traits>
#include <utility>

#include "iq_row_decoders.h"
#include "row_decoders.h"
#include "tiling.h"

namespace tg {
namespace {

// A slice is 32 columns of LANES rows. Weight i of a lane's row is scale * (byte i % 4 of codes[i / 4]) + offset.
struct Slice {
  WordVec codes[8];
  FloatVec scale, offset;
};

constexpr int STEP_SLICES = 8;
// While it works, `unpack` prefetches `prefetches` lines this many times.
constexpr int UNPACK_BURSTS = 4;

template <class Type, class... Types>
constexpr bool IS_ONE_OF = (std::is_same_v<Type, Types> || ...);

// A slice needs one scale for 32 weights, and the formats named here have two. NEON multiplies signed codes as they are,
// with no offset, which leaves transposing little to save.
template <class Format>
constexpr bool GAINS_BY_TRANSPOSING = !IS_ONE_OF<Format, Q2_K, Q3_K, Q6_K, IQ1_M, IQ2_XS, IQ2_S, NVFP4> &&
                                      (FragmentOf<Format>::HAS_OFFSET || LANES > 4);

// Lane r of result i is word i of the 16 bytes at `address(r)`.
template <class Address>
TG_INLINE Four<WordVec> words_by_row(Address address) {
  Four<WordVec> words;
  TG_UNROLL
  for (int i = 0; i < 4; ++i) words.at[i] = load_quads([&](u32 quad) TG_LAMBDA { return address(4 * quad + i); });
  transpose(words.at);
  return words;
}

// This has a RowDecoder for each lane. Lanes past the end of the matrix repeat its last row.
template <class Format>
struct LaneDecoders {
  using Decoder = RowDecoder<Format>;
  static constexpr Range RANGE = FragmentOf<Format>::RANGE;

  Decoder rows[LANES];

  LaneDecoders(Matrix m, int first_row) : LaneDecoders(m, first_row, std::make_integer_sequence<int, LANES>{}) {}

  template <int... LANE>
  LaneDecoders(Matrix m, int first_row, std::integer_sequence<int, LANE...>)
      : rows{Decoder(m, smaller(first_row + LANE, m.rows - 1))...} {}
};

// This serves any format, by transposing the rows' fragments.
template <class Format>
struct SliceDecoder : LaneDecoders<Format> {
  using LaneDecoders<Format>::LaneDecoders;
  // With fewer tokens, transposing takes longer than it saves.
  static constexpr int MIN_TOKENS = LANES == 8 ? 8 : 12;
  static constexpr int PARTS = RowDecoder<Format>::PARTS;

  TG_NOINLINE void unpack(u64 step, Slice* __restrict slices, Prefetcher& __restrict prefetcher, int prefetches) {
    WordVec codes[LANES][4][PARTS], factors[LANES][PARTS];
    for (int lane = 0; lane < LANES; ++lane) {
      if (lane % (LANES / UNPACK_BURSTS) == 0) prefetcher.advance(prefetches);
      this->rows[lane].prepare(step);
      TG_UNROLL
      for (int part = 0; part < PARTS; ++part) {
        const FragmentOf<Format> fragment = this->rows[lane].fragment(step, part);
        TG_UNROLL
        for (int i = 0; i < 4; ++i) codes[lane][i][part] = fragment.codes[i];
        factors[lane][part] = pick_lanes<0, 2, 0, 2>(WordVec(fragment.scale), WordVec(fragment.offset));
      }
    }
    // A quad of a fragment holds the four groups of two slices.
    for (int quarter = 0; quarter < 4; ++quarter) {
      Slice* pair = slices + 2 * quarter;
      const auto quad = [&](const WordVec* parts)
                            TG_LAMBDA { return reinterpret_cast<const u8*>(parts) + 16 * quarter; };
      TG_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Four<WordVec> words = words_by_row([&](u32 lane) TG_LAMBDA { return quad(codes[lane][i]); });
        TG_UNROLL
        for (int group = 0; group < 4; ++group) pair[group / 2].codes[group % 2 * 4 + i] = words.at[group];
      }
      const Four<WordVec> words = words_by_row([&](u32 lane) TG_LAMBDA { return quad(factors[lane]); });
      TG_UNROLL
      for (int i = 0; i < 2; ++i) {
        pair[i].scale = FloatVec(words.at[i]);
        pair[i].offset = FloatVec(words.at[2 + i]);
      }
    }
  }
};

// Most experts are Q4_K or Q5_K. Transposing their blocks while they are still packed takes fewer instructions than
// even their RowDecoders do.
template <class Format>
struct SubBlockDecoder : LaneDecoders<Format> {
  using LaneDecoders<Format>::LaneDecoders;
  static constexpr int MIN_TOKENS = GEMV_TOKENS + 1;

  TG_NOINLINE void unpack(u64 step, Slice* __restrict slices, Prefetcher& __restrict prefetcher, int prefetches) const {
    const auto words_at = [&](u64 byte) TG_LAMBDA {
      return words_by_row([&](u32 lane) TG_LAMBDA { return this->rows[lane].bytes_at(step) + byte; });
    };
    unpack_scales(words_at(0).at, slices);
    TG_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Four<WordVec> fifth_bits = std::is_same_v<Format, Q5_K> ? words_at(16 + 16 * half) : Four<WordVec>{};
      TG_UNROLL
      for (int pair = 0; pair < STEP_SLICES / 2; ++pair) {
        if (pair % 2 == 0) prefetcher.advance(prefetches);
        const Four<WordVec> nibbles = words_at(Format::BLOCK_BYTES - 128 + 32 * pair + 16 * half);
        TG_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int slice = 2 * pair + i % 2, word = i / 2;
          slices[slice].codes[4 * half + word] =
              fields<4>(nibbles.at[word], 4 * (i % 2)) | fields<1>(fifth_bits.at[word], slice) << 4;
        }
      }
    }
  }

  // The header is the block's `SubBlockScales`.
  static TG_INLINE void unpack_scales(const WordVec (&header)[4], Slice* slices) {
    const FloatVec scale = floats_from_f16(header[0] & 0xffff), minimum = floats_from_f16(header[0] >> 16);
    // Returns the six bits of scale i (`kind` 0) or of minimum i (`kind` 1).
    const auto entry = [&](int kind, int i) TG_LAMBDA {
      const WordVec first_four = header[1 + kind];
      const WordVec last_four = fields<4>(header[3], 4 * kind) | (first_four >> 2 & 0x30 * EACH_BYTE);
      return to_float_vec(IntVec((i < 4 ? first_four : last_four) >> 8 * (i % 4) & 63));
    };
    TG_UNROLL
    for (int i = 0; i < STEP_SLICES; ++i) {
      slices[i].scale = scale * entry(0, i);
      slices[i].offset = -minimum * entry(1, i);
    }
  }
};

template <>
struct SliceDecoder<Q4_K> : SubBlockDecoder<Q4_K> {
  using SubBlockDecoder::SubBlockDecoder;
};

template <>
struct SliceDecoder<Q5_K> : SubBlockDecoder<Q5_K> {
  using SubBlockDecoder::SubBlockDecoder;
};

}  // namespace
}  // namespace tg
