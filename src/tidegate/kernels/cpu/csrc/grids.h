// This header looks up the points of the IQ formats' grids, for all the groups of a fragment at once.
//
// A point comes back as keys, one nibble for each weight. With the weight's sign added, a byte shuffle replaces the key
// with the weight's code. Byte i of a point's word has weight i in its low nibble, and weight i + 4 in its high one.
#pragma once

#include <numeric>

#include "simd/vectors.h"

namespace tg {
namespace {

// The sign lies below a key's top bit. A word of signs then leaves the top bit of each byte clear, as do points with at
// most four magnitudes, and such words can be shuffled without masking on x86.
constexpr u32 SIGN_BIT = 4, SIGN_BITS = SIGN_BIT * 0x11111111;

// This numbers the different magnitudes of an IQ2 or IQ3 grid, of which there are at most 8, and writes its points as
// keys. Points of four weights fill only the low nibbles of a word, so those from index 256 on go into the high ones.
template <const auto& GRID>
struct PackedGrid {
  static constexpr int WEIGHTS = sizeof GRID[0], POINTS = sizeof GRID / WEIGHTS, WORDS = WEIGHTS == 8 ? POINTS : 256;

  // Points of four weights are also kept in 16 bits: weights 0 and 1 in the low nibbles, and 2 and 3 in the high ones.
  alignas(64) u16 halves[WEIGHTS == 4 ? POINTS : 1] = {};
  u32 words[WORDS] = {};
  u8 codes[16] = {};  // A key stands for the weight unit * (codes[key] - centre).
  int unit = 0, centre = 0;

  constexpr PackedGrid() {
    constexpr u32 KEYS[] = {0, 1, 2, 3, 8, 9, 10, 11};
    int magnitudes[8] = {};
    for (int index = 0; index < POINTS; ++index) {
      for (int i = 0; i < WEIGHTS; ++i) {
        const int magnitude = GRID[index] >> 8 * i & 0xff;
        u32 number = 0;
        while (magnitudes[number] != 0 && magnitudes[number] != magnitude) ++number;
        magnitudes[number] = magnitude;
        words[index % WORDS] |= KEYS[number] << (8 * (i % 4) + 4 * (i / 4 + index / WORDS));
        if (WEIGHTS == 4) halves[index] |= KEYS[number] << (8 * (i % 2) + 4 * (i / 2));
      }
    }
    for (const int magnitude : magnitudes) unit = std::gcd(unit, magnitude);
    for (const int magnitude : magnitudes) centre = magnitude / unit > centre ? magnitude / unit : centre;
    for (int i = 0; i < 8; ++i) {
      codes[KEYS[i]] = centre + magnitudes[i] / unit;
      codes[KEYS[i] | SIGN_BIT] = centre - magnitudes[i] / unit;
    }
  }

  constexpr Range range() const {
    return centre < 16 ? Range::FIVE_BITS : centre < 32 ? Range::SIX_BITS : Range::SEVEN_BITS;
  }
};

template <const auto& GRID>
constexpr PackedGrid<GRID> PACKED;

// Lane g of `at[i]` belongs to the i-th point of group g.
template <int COUNT>
struct PointVecs {
  WordVec at[COUNT];
};

// Looks up COUNT points for each lane. `indices(lane)` returns their indices side by side, because loads limit the
// speed, and shifts can take them apart. A gather instruction would be slower on AMD.
template <int COUNT, u32 INDEX_MASK, class Indices>
TG_INLINE PointVecs<COUNT> gather(const u32* table, Indices indices) {
  Quad quads[COUNT][LANES / 4];
  TG_UNROLL
  for (int lane = 0; lane < LANES; ++lane) {
    u32 packed = indices(lane);
    asm("" : "+r"(packed));  // This keeps the compiler from loading each index on its own.
    TG_UNROLL
    for (int i = 0; i < COUNT; ++i) {
      const u32 point = table[packed >> 8 * sizeof indices(0) / COUNT * i & INDEX_MASK];
      Quad& quad = quads[i][lane / 4];
      if (lane % 4 == 0) quad = Quad{point};
      quad[lane % 4] = point;
    }
  }
  PointVecs<COUNT> points;
  TG_UNROLL
  for (int i = 0; i < COUNT; ++i) points.at[i] = join([&](u32 quad) TG_LAMBDA { return quads[i][quad]; });
  return points;
}

// Looks up each lane's four points of four weights, and leaves the high nibbles clear. `low_bytes` has a byte for each
// index. If the grid has 512 points, `ninth_bits` has a bit for each too.
template <const auto& GRID>
TG_INLINE PointVecs<4> short_points(const u8* low_bytes, u64 ninth_bits = 0) {
  constexpr const PackedGrid<GRID>& grid = PACKED<GRID>;
  PointVecs<4> points;
#if defined(TG_AVX512)
  // These grids are small enough to search with permutes, for points 0 and 2 of each lane, and then for 1 and 3.
  TG_UNROLL
  for (int i = 0; i < 2; ++i) {
    const WordVec indices = load<WordVec>(low_bytes) >> 8 * i;
    WordVec pairs = look_up_halves<256>(grid.halves, indices);
    if constexpr (grid.POINTS > 256) {
      const u32 is_later = _pext_u64(ninth_bits >> i, 0x5555555555555555);
      pairs = choose_halves(is_later, pairs, look_up_halves<256>(grid.halves + 256, indices));
    }
    points.at[i] = (pairs & 0x0f0f) | (pairs << 12 & 0x0f0f0000);
    points.at[i + 2] = (pairs >> 16 & 0x0f0f) | (pairs >> 4 & 0x0f0f0000);
  }
#else
  points = gather<4, 0xff>(grid.words, [&](u32 lane) TG_LAMBDA { return load<u32>(low_bytes + 4 * lane); });
  if constexpr (grid.POINTS > 256) {
    // A word holds both points that a low byte may mean, and the ninth bit picks one.
    const WordVec shifts = u32(ninth_bits) >> 4 * lane_numbers() << 2;
    TG_UNROLL
    for (int i = 0; i < 4; ++i) points.at[i] = fields<4>(points.at[i] >> (shifts >> i & 4), 0);
  }
#endif
  return points;
}

}  // namespace
}  // namespace tg
