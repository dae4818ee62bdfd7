// This is the SIMD layer for NEON with the dot-product extension. portable.h says what each function does.
#pragma once

#include <arm_neon.h>

namespace tg {
namespace {

constexpr bool SHUFFLES_ARE_FAST = true;
constexpr int REGISTERS = 32;
constexpr u32 SIGNED_BIAS = 0;

template <class MakeQuad>
TG_INLINE WordVec join(MakeQuad quad) {
  return quad(0);
}

TG_INLINE WordVec repeat(Quad quad) { return quad; }
TG_INLINE WordVec zip_low(WordVec a, WordVec b) { return WordVec(vzip1q_u32(uint32x4_t(a), uint32x4_t(b))); }
TG_INLINE WordVec zip_high(WordVec a, WordVec b) { return WordVec(vzip2q_u32(uint32x4_t(a), uint32x4_t(b))); }
TG_INLINE WordVec zip_low_bytes(WordVec a, WordVec b) { return WordVec(vzip1q_u8(uint8x16_t(a), uint8x16_t(b))); }
TG_INLINE WordVec zip_high_bytes(WordVec a, WordVec b) { return WordVec(vzip2q_u8(uint8x16_t(a), uint8x16_t(b))); }

template <int A0, int A1, int B0, int B1>
TG_INLINE WordVec pick_lanes(WordVec a, WordVec b) {
  return WordVec{a[A0], a[A1], b[B0], b[B1]};
}

TG_INLINE WordVec shuffle_bytes(WordVec table, WordVec indices) {
  return WordVec(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

TG_INLINE WordVec low_nibbles(WordVec bytes) { return fields<4>(bytes, 0); }

TG_INLINE IntVec load_i8s(const u8* source) {
  return IntVec(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<u32>(source))))));
}

TG_INLINE WordVec load_u8s_as_halves(const u8* source) { return WordVec(vmovl_u8(load<uint8x8_t>(source))); }
TG_INLINE WordVec load_u16s(const u8* source) { return WordVec(vmovl_u16(load<uint16x4_t>(source))); }
TG_INLINE FloatVec load_f16s(const u8* source) { return FloatVec(vcvt_f32_f16(load<float16x4_t>(source))); }

TG_INLINE FloatVec floats_from_f16(WordVec halves) {
  return FloatVec(vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(uint32x4_t(halves)))));
}

TG_INLINE FloatVec repeat_f16(const u8* source) { return FloatVec(vdupq_n_f32(load_f16(source))); }
TG_INLINE FloatVec load_e4m3s(const u8* source) { return floats_from_f16(WordVec(load_i8s(source)) << 7 & 0xbf80); }

TG_INLINE void load_e4m3s(const u8* source, FloatVec& first, FloatVec& second) {
  first = load_e4m3s(source);
  second = load_e4m3s(source + LANES);
}

template <Range RANGE>
struct Dots {
  IntVec sums = {};

  TG_INLINE void add(WordVec codes, WordVec activations) {
    sums = IntVec(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(activations)));
  }
  TG_INLINE IntVec whole() const { return sums; }
};

TG_INLINE FloatVec multiply_subtract(FloatVec a, FloatVec b, FloatVec c) {
  return FloatVec(vfmaq_f32(float32x4_t(-c), float32x4_t(a), float32x4_t(b)));
}

TG_INLINE FloatVec larger(FloatVec a, FloatVec b) { return FloatVec(vmaxq_f32(float32x4_t(a), float32x4_t(b))); }
TG_INLINE float largest(FloatVec values) { return vmaxvq_f32(float32x4_t(values)); }
TG_INLINE FloatQuad add_quads(FloatVec values) { return values; }

}  // namespace
}  // namespace tg
