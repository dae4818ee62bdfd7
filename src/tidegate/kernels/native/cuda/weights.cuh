// Stored weights to the BF16 registers that a tensor core multiplies.
//
// The four lanes that share a matrix row take STEP columns at a time. Each lane takes two runs of 16, 32 columns
// apart, because that is what 16 bytes of Q4_K hold. A product does not care in which order it adds its columns, as
// long as the activations come in the same order.
#pragma once
#include <ptx.cuh>

#include "formats/all.h"

namespace tg {

constexpr int STEP = 128;

TG_INLINE u32 lane_column(u32 step) { return step * STEP + (threadIdx.x & 2) * 32 + (threadIdx.x & 1) * 16; }

struct Run {
  u32 pairs[8];
};

TG_INLINE Run join(Four<u32> a, Four<u32> b) {
  return {{a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]}};
}

TG_INLINE Run load_run(const void* address) { return join(load_16_bytes(address, 0), load_16_bytes(address, 1)); }

TG_INLINE Floats to_floats(Floats weights) { return weights; }

TG_INLINE Floats to_floats(Codes codes) {
  // A byte placed in the mantissa of 2^15 is a float at once; a conversion instruction runs at a quarter of the rate.
  const float offset = codes.offset - (32768.0f + 128.0f) * codes.scale;
  Floats weights;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const u32 bits = __byte_perm(codes.words[i / 4] ^ 0x80808080, 0x47000000, 0x7404 + 16 * (i % 4));
    weights.values[i] = float_from_bits(bits) * codes.scale + offset;
  }
  return weights;
}

TG_INLINE Run to_run(Floats weights) {
  Run run;
#pragma unroll
  for (int i = 0; i < 8; ++i) run.pairs[i] = bf16_pair(weights.values[2 * i], weights.values[2 * i + 1]);
  return run;
}

// A lane's two runs, kept small from the load until their use so that many loads can be in flight.
template <class Format, class Read = decltype(Format::read(Matrix{}, 0, 0))>
struct Held {
  Codes codes[2];
  TG_INLINE void fetch(Matrix m, u32 row, u32 step) {
    codes[0] = Format::read(m, row, lane_column(step));
    codes[1] = Format::read(m, row, lane_column(step) + 32);
  }
  TG_INLINE Run run(int which) const { return to_run(to_floats(codes[which])); }
};

template <class Format>
struct Held<Format, Floats> {
  Run runs[2];
  TG_INLINE void fetch(Matrix m, u32 row, u32 step) {
    runs[0] = to_run(Format::read(m, row, lane_column(step)));
    runs[1] = to_run(Format::read(m, row, lane_column(step) + 32));
  }
  TG_INLINE Run run(int which) const { return runs[which]; }
};

template <>
struct Held<BF16, Floats> {
  Run runs[2];
  TG_INLINE void fetch(Matrix m, u32 row, u32 step) {
    const u8* start = m.data + (i64(row) * m.columns + lane_column(step)) * 2;
    runs[0] = join(load<Four<u32>>(start), load<Four<u32>>(start + 16));
    runs[1] = join(load<Four<u32>>(start + 64), load<Four<u32>>(start + 80));
  }
  TG_INLINE Run run(int which) const { return runs[which]; }
};

// Hand-tuned, since Q4_K has the fewest instructions to spend on a weight: one load serves both runs, and the
// arithmetic is done two weights at a time.
template <>
struct Held<Q4_K, Codes> {
  Four<u32> header, nibbles;
  bool late;  // whether the step is the second of its block of 256

  TG_INLINE void fetch(Matrix m, u32 row, u32 step) {
    const u8* block = m.data + row * (m.columns / 256 * 144) + step / 2 * 144;
    late = step % 2;
    header = load<Four<u32>>(block);
    nibbles = load<Four<u32>>(block + threadIdx.x % 4 * 16 + (16 + 64 * late));
  }

  TG_INLINE Run run(int which) const {
    const u32 a = header.at[1], b = header.at[2], c = header.at[3];
    const u32 scales = late ? (c & 0x0f0f0f0f) | (a >> 2 & 0x30303030) : a & 0x3f3f3f3f;
    const u32 minimums = late ? (c >> 4 & 0x0f0f0f0f) | (b >> 2 & 0x30303030) : b & 0x3f3f3f3f;
    const u32 byte = 0x4440 | (threadIdx.x & 2) | which;
    const float scale = float_from_f16(u16(header.at[0])) * float(__byte_perm(scales, 0, byte));
    const float minimum = float_from_f16(u16(header.at[0] >> 16)) * float(__byte_perm(minimums, 0, byte));
    // Centring the codes on 8 keeps the offset small, and with it the error of rounding it to BF16.
    const float offset = 8.0f * scale - minimum;
    const u32 scale_pair = bf16_pair(scale, scale), offset_pair = bf16_pair(offset, offset);
    constexpr u32 ONES = 0x3f803f80, MINUS_136S = 0xc308c308;
    Run run;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 codes = nibbles.at[i / 2] >> 4 * which & 0x0f0f0f0f;
      const u32 plus_128 = __byte_perm(codes, 0x43, i % 2 ? 0x4342 : 0x4140);
      run.pairs[i] = bf16_pair_fma(bf16_pair_fma(plus_128, ONES, MINUS_136S), scale_pair, offset_pair);
    }
    return run;
  }
};

// Adds the products of two weight rows' runs and a token's run, for the warp's 16 rows and 8 tokens.
TG_INLINE void multiply_runs(float (&sums)[4], const Run& top, const Run& bottom, const Run& x) {
#pragma unroll
  for (int i = 0; i < 8; i += 2)
    mma(sums, top.pairs[i], bottom.pairs[i], top.pairs[i + 1], bottom.pairs[i + 1], x.pairs[i], x.pairs[i + 1]);
}

}  // namespace tg
