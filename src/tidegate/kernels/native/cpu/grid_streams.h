// Streams for the grid formats of the usual 2- and 3-bit files. Each lane does what `read` does for its group.
#pragma once

#include "streams.h"

namespace tg {
namespace {

typedef i8 Bytes __attribute__((vector_size(4 * LANES)));

// Each half of a lane holds 7 signs, and gets the eighth that makes their number even.
TG_INLINE Words with_parities(Words signs) {
  Words parity = signs ^ signs << 4;
  parity ^= parity << 2;
  parity ^= parity << 1;
  return signs | (parity & 0x00800080);
}

// `magnitudes(i)` is word i of each group. A group's 16 signs are bytes 0 and `second_byte` of its lane of `signs`.
template <class Magnitudes>
TG_INLINE CodeStrip<Range::SIGNED> signed_strip(Magnitudes magnitudes, Words signs, u32 second_byte, Reals scale) {
  CodeStrip<Range::SIGNED> strip = {{}, scale, {}};
  TG_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Words spread = shuffle_bytes(signs, (lane_numbers() % 4 * 4 + i / 2 * second_byte) * EACH_BYTE);
    const Bytes bits = Bytes(Words{} + (0x08040201u << 4 * (i % 2)));
    const Bytes negative = (Bytes(spread) & bits) == bits;
    strip.codes[i] = Words((Bytes(magnitudes(i)) ^ negative) - negative);
  }
  strip.add_bias();
  return strip;
}

TG_INLINE Reals odd_scales(Words nibbles) { return to_reals(Ints(2 * (nibbles & 15) + 1)); }

template <>
struct Stream<IQ2_XS> : CodeSteps<Range::SIGNED, IQ2_XS::BLOCK_BYTES> {
  using Steps::Steps;

  TG_INLINE Strip strip(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const Words pairs = load<Words>(block + 2 + 4 * LANES * part), group = groups_of(part);
    const Words nibbles = bytes_by_lane(load<Quad>(block + 58), 8 + group / 2) >> 4 * (group % 2);
    const auto magnitudes = [&](int i) TG_LAMBDA {
      return gather(reinterpret_cast<const u32*>(IQ2_XS_GRID) + i % 2, 2 * (pairs >> 16 * (i / 2) & 511));
    };
    return signed_strip(magnitudes, with_parities(pairs >> 9 & 0x007f007f), 2,
                        load_f16(block) * 0.125f * odd_scales(nibbles));
  }
};

template <>
struct Stream<IQ3_XXS> : CodeSteps<Range::SIGNED, IQ3_XXS::BLOCK_BYTES> {
  using Steps::Steps;

  TG_INLINE Strip strip(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const Words indices = load<Words>(block + 2 + 4 * LANES * part), group = groups_of(part);
    const Words nearby = load_quarters(part, [&](u32 quarter) TG_LAMBDA { return block + 66 + 16 * (quarter / 2); });
    const Words extras = shuffle_bytes(nearby, group / 2 % 4 * 4 * EACH_BYTE + 0x03020100);
    const Words signs = extras >> 14 * (group % 2);
    return signed_strip([&](int i) TG_LAMBDA { return gather(IQ3_XXS_GRID, indices >> 8 * i & 0xff); },
                        with_parities((signs & 0x7f) | (signs << 9 & 0x007f0000)), 2,
                        load_f16(block) * 0.25f * odd_scales(extras >> 28));
  }
};

template <>
struct Stream<IQ3_S> : CodeSteps<Range::SIGNED, IQ3_S::BLOCK_BYTES> {
  using Steps::Steps;

  TG_INLINE Strip strip(u64 step, int part) const {
    const u8* block = bytes_at(step);
    const Words low = load<Words>(block + 2 + 4 * LANES * part), group = groups_of(part);
    const Words high = bytes_by_lane(load<Quad>(block + 66), group / 2) >> 4 * (group % 2);
    return signed_strip([&](int i)
                            TG_LAMBDA { return gather(IQ3_S_GRID, (low >> 8 * i & 0xff) | (high << (8 - i) & 256)); },
                        load_u16s(block + 74 + 2 * LANES * part), 1,
                        load_f16(block) * odd_scales(load<u32>(block + 106) >> 4 * (group / 2)));
  }
};

}  // namespace
}  // namespace tg
