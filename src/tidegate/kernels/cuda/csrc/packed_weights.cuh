// This header says which weights each lane of a warp loads, and how it holds them until they are multiplied.
//
// Four lanes share a matrix row and advance along it in K steps of K_STEP columns. In a step, each lane takes two
// fragments of 16 weights. A dot product may add its columns in any order, as long as the activations come in the same
// order. The two lie FRAGMENT_STRIDE columns apart: 32, which is what 16 bytes of Q4_K hold, or else 64, at which the
// four lanes read one cache line of x together.
#pragma once
#include "fragments.cuh"

namespace tg {

constexpr int K_STEP = 128;

TG_INLINE SplitIndex lane_column(SplitIndex step, int fragment = 0) {
  const u32 lane = FRAGMENT_STRIDE == 32 ? (threadIdx.x & 2) * 32 + (threadIdx.x & 1) * 16 : threadIdx.x % 4 * 16;
  return {step.varying * K_STEP + lane, step.fixed * K_STEP + fragment * FRAGMENT_STRIDE};
}

// A lane's two fragments stay packed from their load until their use, so that many loads can be in flight.
template <class Format, class Group = GroupOf<Format>>
struct PackedWeights {
  Group groups[2];
  TG_INLINE void fetch(Matrix m, u32 row, SplitIndex step) {
    groups[0] = Format::read(m, row, lane_column(step));
    groups[1] = Format::read(m, row, lane_column(step, 1));
  }
  TG_INLINE Fragment fragment(int which) const { return to_fragment(groups[which]); }
};

template <class Format>
struct PackedWeights<Format, Floats> {
  Fragment fragments[2];
  TG_INLINE void fetch(Matrix m, u32 row, SplitIndex step) {
    fragments[0] = to_fragment(Format::read(m, row, lane_column(step)));
    fragments[1] = to_fragment(Format::read(m, row, lane_column(step, 1)));
  }
  TG_INLINE Fragment fragment(int which) const { return fragments[which]; }
};

template <>
struct PackedWeights<BF16, Floats> {
  Fragment fragments[2];
  TG_INLINE void fetch(Matrix m, u32 row, SplitIndex step) {
    const u8* start = BF16::block_at(m, row, lane_column(step));
    fragments[0] = join(load<Four<u32>>(start), load<Four<u32>>(start + 16));
    fragments[1] =
        join(load<Four<u32>>(start + 2 * FRAGMENT_STRIDE), load<Four<u32>>(start + 2 * FRAGMENT_STRIDE + 16));
  }
  TG_INLINE Fragment fragment(int which) const { return fragments[which]; }
};

// Q4_K, the most used format, is held exactly as it is stored. That takes the fewest registers, and one load serves
// both fragments.
template <>
struct PackedWeights<Q4_K> {
  SubBlockScales header;
  Four<u32> nibbles;
  bool is_second_half;  // The K step is the second half of its super-block.

  TG_INLINE void fetch(Matrix m, u32 row, SplitIndex step) {
    const u8* block = m.data + row * (m.columns / 256 * 144) + u32(step) / 2 * 144;
    is_second_half = u32(step) % 2;
    header = {load<Four<u32>>(block)};
    nibbles = load<Four<u32>>(block + threadIdx.x % 4 * 16 + (16 + 64 * is_second_half));
  }

  TG_INLINE Fragment fragment(int which) const {
    const u32 byte = 0x4440 | (threadIdx.x & 2) | which;
    // The high nibbles stay where they are, which makes their codes 16 times as large.
    const auto codes = [&](int i) { return nibbles.at[i] & (0x0f * EACH_BYTE << 4 * which); };
    const float scale_unit = header.scale_unit() * (which ? SCALE_FACTOR / 16 : SCALE_FACTOR);
    const float scale = scale_unit * float(__byte_perm(header.scales(is_second_half), 0, byte));
    const float offset =
        header.offset_unit() * OFFSET_FACTOR * float(__byte_perm(header.minimums(is_second_half), 0, byte));
    return code_fragment({codes(0), codes(1), codes(2), codes(3)}, twice(scale), twice(offset));
  }
};

// Most files have their other weights in 8 bits. One load brings all four scales of a K step.
template <>
struct PackedWeights<Q8_PLANES> {
  Four<u32> codes[2];
  u64 scales;

  TG_INLINE void fetch(Matrix m, u32 row, SplitIndex step) {
#pragma unroll
    for (int i = 0; i < 2; ++i) codes[i] = load<Four<u32>>(Q8_PLANES::codes_at(m, row, lane_column(step, i)));
    scales = load<u64>(Q8_PLANES::scale_at(m, row, K_STEP * step));
  }

  TG_INLINE Fragment fragment(int which) const {
    const u32 bytes = 0x10 + u32(lane_column(0, which)) / 32 * 0x22, (&words)[4] = codes[which].at;
    const float scale = float_from_f16(__byte_perm(u32(scales), u32(scales >> 32), bytes));
    return to_fragment(Codes{{words[0], words[1], words[2], words[3]}, scale});
  }
};

// Accumulates the dot products of the warp's 16 weight rows and 8 tokens, over one fragment from each lane.
TG_INLINE void mma_fragments(float (&sums)[4], const Fragment& top, const Fragment& bottom, const Fragment& x) {
#pragma unroll
  for (int i = 0; i < 8; i += 2)
    mma(sums, top.pairs[i], bottom.pairs[i], top.pairs[i + 1], bottom.pairs[i + 1], x.pairs[i], x.pairs[i + 1]);
}

}  // namespace tg
