// This is the SIMD layer for AVX2 with FMA and F16C. portable.h says what each function does.
#pragma once

#include <immintrin.h>

namespace tg {
namespace {

constexpr bool SHUFFLES_ARE_FAST = true;
constexpr int REGISTERS = 16;
constexpr u32 SIGNED_BIAS = 0;

template <class MakeQuad>
TG_INLINE WordVec join(MakeQuad quad) {
  return WordVec(_mm256_inserti128_si256(_mm256_castsi128_si256(__m128i(quad(0))), __m128i(quad(1)), 1));
}

TG_INLINE WordVec repeat(Quad quad) { return WordVec(_mm256_broadcastsi128_si256(__m128i(quad))); }
TG_INLINE WordVec zip_low(WordVec a, WordVec b) { return WordVec(_mm256_unpacklo_epi32(__m256i(a), __m256i(b))); }
TG_INLINE WordVec zip_high(WordVec a, WordVec b) { return WordVec(_mm256_unpackhi_epi32(__m256i(a), __m256i(b))); }
TG_INLINE WordVec zip_low_bytes(WordVec a, WordVec b) { return WordVec(_mm256_unpacklo_epi8(__m256i(a), __m256i(b))); }
TG_INLINE WordVec zip_high_bytes(WordVec a, WordVec b) { return WordVec(_mm256_unpackhi_epi8(__m256i(a), __m256i(b))); }

template <int A0, int A1, int B0, int B1>
TG_INLINE WordVec pick_lanes(WordVec a, WordVec b) {
  return WordVec(_mm256_shuffle_ps(__m256(a), __m256(b), _MM_SHUFFLE(B1, B0, A1, A0)));
}

TG_INLINE WordVec shuffle_bytes(WordVec table, WordVec indices) {
  return WordVec(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

TG_INLINE WordVec low_nibbles(WordVec bytes) { return bytes; }  // The shuffle ignores bits 4 to 6.

TG_INLINE IntVec load_i8s(const u8* source) {
  return IntVec(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<i64>(source))));
}
TG_INLINE WordVec load_u8s_as_halves(const u8* source) {
  return WordVec(_mm256_cvtepu8_epi16(__m128i(load<Quad>(source))));
}
TG_INLINE WordVec load_u16s(const u8* source) { return WordVec(_mm256_cvtepu16_epi32(__m128i(load<Quad>(source)))); }
TG_INLINE FloatVec load_f16s(const u8* source) { return _mm256_cvtph_ps(__m128i(load<Quad>(source))); }
TG_INLINE FloatVec repeat_f16(const u8* source) { return _mm256_cvtph_ps(_mm_set1_epi16(load<short>(source))); }

TG_INLINE FloatVec load_e4m3s(const u8* source) {
  const __m128i halves = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<i64>(source)));
  return _mm256_cvtph_ps(_mm_and_si128(_mm_slli_epi16(halves, 7), _mm_set1_epi16(short(0xbf80))));
}

TG_INLINE void load_e4m3s(const u8* source, FloatVec& first, FloatVec& second) {
  const __m256i bytes = _mm256_cvtepi8_epi16(__m128i(load<Quad>(source)));
  const __m256i halves = _mm256_and_si256(_mm256_slli_epi16(bytes, 7), _mm256_set1_epi16(short(0xbf80)));
  first = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  second = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

TG_INLINE FloatVec floats_from_f16(WordVec halves) {
  const __m256i wide = __m256i(halves);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
}

// AVX2's only byte multiplication is unsigned by signed, and leaves sums of two products in 16 bits. The smaller the
// codes are, the more of those sums can be added before they must be widened. A signed code passes its sign to the
// activation.
template <Range RANGE>
struct Dots {
  static constexpr int MAX_PENDING = RANGE == Range::FOUR_BITS   ? 8
                                     : RANGE == Range::FIVE_BITS ? 4
                                     : RANGE == Range::SIX_BITS  ? 2
                                                                 : 1;
  IntVec sums = {};
  __m256i narrow = {};
  int pending = 0;  // The callers' loops are unrolled, so this is known at compile time.

  TG_INLINE void add(WordVec codes, WordVec activations) {
    const __m256i code = __m256i(codes), activation = __m256i(activations);
    const __m256i pairs = RANGE == Range::SIGNED
                              ? _mm256_maddubs_epi16(_mm256_abs_epi8(code), _mm256_sign_epi8(activation, code))
                              : _mm256_maddubs_epi16(code, activation);
    narrow = _mm256_add_epi16(narrow, pairs);
    // The empty statements keep the compiler from putting off the additions, for which it has too few registers.
    asm("" : "+x"(narrow));
    if (++pending < MAX_PENDING) return;
    *this = {whole()};
    asm("" : "+x"(sums));
  }
  TG_INLINE IntVec whole() const {
    return pending == 0 ? sums : sums + IntVec(_mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
  }
};

TG_INLINE FloatVec multiply_subtract(FloatVec a, FloatVec b, FloatVec c) { return _mm256_fmsub_ps(a, b, c); }
TG_INLINE FloatVec larger(FloatVec a, FloatVec b) { return _mm256_max_ps(a, b); }

TG_INLINE float largest(FloatVec values) {
  __m128 peaks = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
  peaks = _mm_max_ps(peaks, _mm_movehl_ps(peaks, peaks));
  return _mm_max_ss(peaks, _mm_movehdup_ps(peaks))[0];
}

TG_INLINE FloatQuad add_quads(FloatVec values) {
  return _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
}

}  // namespace
}  // namespace tg
