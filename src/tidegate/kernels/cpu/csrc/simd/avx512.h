// This is the SIMD layer for AVX-512 with BW and VNNI. portable.h says what each function does.
#pragma once

// GCC 12 warns about the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace tg {
namespace {

constexpr bool SHUFFLES_ARE_FAST = true;
constexpr int REGISTERS = 32;
constexpr u32 SIGNED_BIAS = 128;  // VNNI multiplies unsigned bytes by signed ones

template <class MakeQuad>
TG_INLINE WordVec join(MakeQuad quad) {
  __m512i joined = _mm512_castsi128_si512(__m128i(quad(0)));
  joined = _mm512_inserti32x4(joined, __m128i(quad(1)), 1);
  joined = _mm512_inserti32x4(joined, __m128i(quad(2)), 2);
  return WordVec(_mm512_inserti32x4(joined, __m128i(quad(3)), 3));
}

TG_INLINE WordVec repeat(Quad quad) { return WordVec(_mm512_broadcast_i32x4(__m128i(quad))); }
TG_INLINE WordVec zip_low(WordVec a, WordVec b) { return WordVec(_mm512_unpacklo_epi32(__m512i(a), __m512i(b))); }
TG_INLINE WordVec zip_high(WordVec a, WordVec b) { return WordVec(_mm512_unpackhi_epi32(__m512i(a), __m512i(b))); }
TG_INLINE WordVec zip_low_bytes(WordVec a, WordVec b) { return WordVec(_mm512_unpacklo_epi8(__m512i(a), __m512i(b))); }
TG_INLINE WordVec zip_high_bytes(WordVec a, WordVec b) { return WordVec(_mm512_unpackhi_epi8(__m512i(a), __m512i(b))); }

template <int A0, int A1, int B0, int B1>
TG_INLINE WordVec pick_lanes(WordVec a, WordVec b) {
  return WordVec(_mm512_shuffle_ps(__m512(a), __m512(b), _MM_SHUFFLE(B1, B0, A1, A0)));
}

TG_INLINE WordVec shuffle_bytes(WordVec table, WordVec indices) {
  return WordVec(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

TG_INLINE WordVec low_nibbles(WordVec bytes) { return bytes; }  // The shuffle ignores bits 4 to 6.

// Only AVX-512 has the next two functions. This one takes half i from `set` if bit i of `mask` is set.
TG_INLINE WordVec choose_halves(u32 mask, WordVec clear, WordVec set) {
  return WordVec(_mm512_mask_blend_epi16(mask, __m512i(clear), __m512i(set)));
}

// Each half of a lane is replaced by the entry of `table` that it names, modulo ENTRIES. A permute searches 64 entries,
// and the index's higher bits choose among the permutes.
template <int ENTRIES>
TG_INLINE WordVec look_up_halves(const u16* table, WordVec indices) {
  if constexpr (ENTRIES == 64) {
    const __m512i first = _mm512_loadu_si512(table), second = _mm512_loadu_si512(table + 32);
    return WordVec(_mm512_permutex2var_epi16(first, __m512i(indices), second));
  } else {
    constexpr int HALF = ENTRIES / 2;
    const u32 is_later = _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(HALF));
    return choose_halves(is_later, look_up_halves<HALF>(table, indices), look_up_halves<HALF>(table + HALF, indices));
  }
}

TG_INLINE __m256i load_32_bytes(const u8* source) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
}
TG_INLINE IntVec load_i8s(const u8* source) { return IntVec(_mm512_cvtepi8_epi32(__m128i(load<Quad>(source)))); }
TG_INLINE WordVec load_u8s_as_halves(const u8* source) { return WordVec(_mm512_cvtepu8_epi16(load_32_bytes(source))); }
TG_INLINE WordVec load_u16s(const u8* source) { return WordVec(_mm512_cvtepu16_epi32(load_32_bytes(source))); }
TG_INLINE FloatVec load_f16s(const u8* source) { return _mm512_cvtph_ps(load_32_bytes(source)); }
TG_INLINE FloatVec floats_from_f16(WordVec halves) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(halves))); }
TG_INLINE FloatVec repeat_f16(const u8* source) { return _mm512_cvtph_ps(_mm256_set1_epi16(load<short>(source))); }

TG_INLINE FloatVec load_e4m3s(const u8* source) {
  const __m256i halves = _mm256_cvtepi8_epi16(__m128i(load<Quad>(source)));
  return _mm512_cvtph_ps(_mm256_and_si256(_mm256_slli_epi16(halves, 7), _mm256_set1_epi16(short(0xbf80))));
}

TG_INLINE void load_e4m3s(const u8* source, FloatVec& first, FloatVec& second) {
  const __m512i bytes = _mm512_cvtepi8_epi16(load_32_bytes(source));
  const __m512i halves = _mm512_and_si512(_mm512_slli_epi16(bytes, 7), _mm512_set1_epi16(short(0xbf80)));
  first = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
  second = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
}

template <Range RANGE>
struct Dots {
  IntVec sums = {};

  TG_INLINE void add(WordVec codes, WordVec activations) {
    sums = IntVec(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(activations)));
  }
  TG_INLINE IntVec whole() const { return sums; }
};

TG_INLINE FloatVec multiply_subtract(FloatVec a, FloatVec b, FloatVec c) { return _mm512_fmsub_ps(a, b, c); }
TG_INLINE FloatVec larger(FloatVec a, FloatVec b) { return _mm512_max_ps(a, b); }
TG_INLINE float largest(FloatVec values) { return _mm512_reduce_max_ps(values); }

TG_INLINE FloatQuad add_quads(FloatVec values) {
  const __m256 halves = _mm512_castps512_ps256(values) + _mm512_extractf32x8_ps(values, 1);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

}  // namespace
}  // namespace tg
