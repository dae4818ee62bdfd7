// This header dequantizes each kind of group (see quant/csrc/groups.h) to a fragment: 16 weights in the BF16 registers
// that one lane gives to the tensor cores.
//
// At a byte or less for each weight, instructions are as scarce as bandwidth. So codes are converted two at a time,
// and their scale is rounded to BF16. That error is far below the format's own.
#pragma once
#include <ptx.cuh>

#include "quant/csrc/all.h"

namespace tg {

struct Fragment {
  u32 pairs[8];
};

TG_INLINE Fragment join(Four<u32> a, Four<u32> b) {
  return {{a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]}};
}

TG_INLINE Fragment load_fragment(const void* address) {
  return join(load_16_bytes(address, 0), load_16_bytes(address, 1));
}

TG_INLINE Floats to_floats(Floats weights) { return weights; }

TG_INLINE Floats to_floats(Codes codes) {
  // A byte placed in the mantissa of 2^15 is already a float. A conversion instruction runs at a quarter of the rate.
  const float offset = codes.offset - (32768.0f + 128.0f) * codes.scale;
  Floats weights;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const u32 bits = __byte_perm(codes.words[i / 4] ^ 0x80808080, 0x47000000, 0x7404 + 16 * (i % 4));
    weights.values[i] = float_from_bits(bits) * codes.scale + offset;
  }
  return weights;
}

TG_INLINE Fragment to_fragment(Floats weights) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 8; ++i) fragment.pairs[i] = bf16_pair(weights.values[2 * i], weights.values[2 * i + 1]);
  return fragment;
}

TG_INLINE u32 twice(float value) { return bf16_pair(value, value); }

// Each of these is a pair of BF16 values. SIGNS is also a pair of -0.
constexpr u32 MINUS_128S = 0xc300c300, SIGNS = 0x80008000;

// An integer code needs no conversion: as the low byte of a BF16, it reads as exactly 2^-133 of itself. So one FMA
// gives two weights. A scale of 2^133 would overflow, so such a fragment holds its weights in units of CODE_UNIT.
constexpr float CODE_UNIT = 0x1p32f, SCALE_FACTOR = 0x1p101f, OFFSET_FACTOR = 1 / CODE_UNIT;

// Returns what the sums over a kind of group's fragments must be multiplied by.
TG_INLINE float fragment_unit(const void*) { return 1.0f; }
TG_INLINE float fragment_unit(const Codes*) { return CODE_UNIT; }
template <int BITS>
TG_INLINE float fragment_unit(const CentredCodes<BITS>*) {
  return CODE_UNIT;
}
template <const auto& GRID>
TG_INLINE float fragment_unit(const TernaryPoints<GRID>*) {
  return CODE_UNIT;
}

// Returns scale * code + offset for 16 unsigned bytes. Both pairs have been multiplied by their factors.
TG_INLINE Fragment code_fragment(const u32 (&words)[4], u32 scale, u32 offset) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    fragment.pairs[i] = bf16_pair_fma(pick_bytes(words[i / 2], 0, i % 2 ? 0x4342 : 0x4140), scale, offset);
  return fragment;
}

// The offset comes from the rounded scale, and CENTRE is a power of two, so the centre's weight is exactly zero.
template <u32 CENTRE>
TG_INLINE Fragment centred_fragment(const u32 (&words)[4], float scale) {
  const u32 scales = twice(scale * SCALE_FACTOR);
  return code_fragment(words, scales, bf16_pair_fma(scales, SIGNS | CENTRE * 0x10001, SIGNS));
}

// Formats with signed codes have no offset.
TG_INLINE Fragment to_fragment(const Codes& codes) {
  const auto biased = [&](int i) { return codes.words[i] ^ 0x80 * EACH_BYTE; };
  return centred_fragment<128>({biased(0), biased(1), biased(2), biased(3)}, codes.scale);
}

template <int BITS>
TG_INLINE Fragment to_fragment(const CentredCodes<BITS>& codes) {
  return centred_fragment<1 << (BITS - 1)>(codes.words, codes.scale);
}

template <int BITS>
TG_INLINE Fragment to_fragment(const SmallCodes<BITS>& codes) {
  return code_fragment(codes.words, twice(codes.scale * SCALE_FACTOR), twice(codes.offset * OFFSET_FACTOR));
}

// Lanes look up points all over an IQ grid, which shared memory serves better than the L1 cache.
template <const auto& GRID>
TG_INLINE auto* shared_grid() {
  alignas(16) __shared__ decltype(+GRID[0]) copy[sizeof GRID / sizeof GRID[0]];
  return copy;
}

// Copies a format's grid, if it has one, to shared memory. Every thread of a block calls this before `to_fragment`.
template <int THREADS, class Group>
TG_INLINE void prepare(const Group*) {}

template <int THREADS, const auto& GRID>
TG_INLINE void share_grid() {
  constexpr int CHUNKS = sizeof GRID / 16;
#pragma unroll
  for (int first = 0; first < CHUNKS; first += THREADS) {
    const int chunk = first + threadIdx.x;
    if (chunk < CHUNKS) store_16_bytes(shared_grid<GRID>(), chunk, load_16_bytes(GRID, chunk));
  }
  __syncthreads();
}

template <int THREADS, const auto& GRID>
TG_INLINE void prepare(const Points<GRID>*) {
  share_grid<THREADS, GRID>();
}

template <int THREADS, const auto& GRID>
TG_INLINE void prepare(const TernaryPoints<GRID>*) {
  share_grid<THREADS, GRID>();
}

template <const auto& GRID>
TG_INLINE Fragment to_fragment(const TernaryPoints<GRID>& points) {
  return to_fragment(centred(points, shared_grid<GRID>()));
}

// Returns the first or the last two bytes of a word as BF16, plus 128. A byte below 128 that is placed in the mantissa
// of 128 needs no conversion.
TG_INLINE u32 plus_128(u32 bytes, int which) { return pick_bytes(bytes, in_register(0x43), which ? 0x4342 : 0x4140); }

template <const auto& GRID>
TG_INLINE Fragment to_fragment(const Points<GRID>& points) {
  // The offset is exact, so it cancels the 128 that `plus_128` adds.
  const u32 scale = twice(points.scale), offset = bf16_pair_fma(scale, MINUS_128S, SIGNS);
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 sizes = bf16_pair_fma(plus_128(magnitudes(points, shared_grid<GRID>(), i / 2), i % 2), scale, offset);
    const u32 signs = points.signs[i / 4] * (0x40008000 >> 2 * (i % 4));  // This moves two sign bits to bits 15 and 31.
    fragment.pairs[i] = sizes ^ (signs & SIGNS);
  }
  return fragment;
}

// Shifted into a BF16's fields, an E4M3 reads as exactly 2^-120 of itself, subnormals too.
TG_INLINE Fragment to_fragment(const E4m3s& group) {
  constexpr u32 TWO_TO_120S = 0x7b807b80;
  const u32 scale = twice(group.scale);
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 bytes = __byte_perm(group.bytes.at[i / 2], 0, i % 2 ? 0x4342 : 0x4140);
    const u32 tiny = (bytes + (bytes & 0x00800080) * 15) * 16;  // The sign moves four places further than the rest.
    fragment.pairs[i] = bf16_pair_fma(bf16_pair_fma(tiny, TWO_TO_120S, SIGNS), scale, SIGNS);
  }
  return fragment;
}

}  // namespace tg
