// This header is the SIMD layer under the kernels. A vector has LANES lanes of 32 bits, and the compiler's own
// operators work on it.
//
// Each instruction set supplies the remaining operations in a header beside this one, and portable.h is their
// specification. All of it is in an unnamed namespace, so that the linker cannot hand one instruction set's copy of a
// function to another's caller.
#pragma once

#include "quant/csrc/bits.h"

#define TG_LAMBDA __attribute__((always_inline))
#define TG_NOINLINE __attribute__((noinline))

namespace tg {
namespace {

#if defined(TG_AVX512)
constexpr int LANES = 16;
#elif defined(TG_AVX2)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef u32 WordVec __attribute__((vector_size(4 * LANES)));
typedef int IntVec __attribute__((vector_size(4 * LANES)));
typedef float FloatVec __attribute__((vector_size(4 * LANES)));
// Shuffles stay within four lanes, so a vector is handled as LANES / 4 quads side by side.
typedef u32 Quad __attribute__((vector_size(16)));
typedef float FloatQuad __attribute__((vector_size(16)));

// Codes are unsigned with at most so many bits, or they are any signed bytes. On x86, fewer bits are cheaper to
// multiply.
enum class Range { FOUR_BITS, FIVE_BITS, SIX_BITS, SEVEN_BITS, SIGNED };

}  // namespace
}  // namespace tg

#if defined(TG_AVX512)
#include "avx512.h"
#elif defined(TG_AVX2)
#include "avx2.h"
#elif defined(TG_NEON)
#include "neon.h"
#else
#include "portable.h"
#endif

namespace tg {
namespace {

TG_INLINE FloatVec splat(float value) { return value - FloatVec{}; }
TG_INLINE FloatVec load_floats(const float* source) { return load<FloatVec>(reinterpret_cast<const u8*>(source)); }
TG_INLINE void store_floats(float* target, FloatVec values) { __builtin_memcpy(target, &values, sizeof values); }
TG_INLINE FloatVec to_float_vec(IntVec values) { return __builtin_convertvector(values, FloatVec); }

// This uses no intrinsics, so that the compiler folds what is computed from it.
TG_INLINE WordVec lane_numbers() {
  static constexpr u32 NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<WordVec>(reinterpret_cast<const u8*>(NUMBERS));
}

// Quad q of the result is the 16 bytes at `address(q)`.
template <class Address>
TG_INLINE WordVec load_quads(Address address) {
  return join([&](u32 quad) TG_LAMBDA { return load<Quad>(address(quad)); });
}

// Within each quad, swaps lane i of vector j with lane j of vector i.
TG_INLINE void transpose(WordVec (&vectors)[4]) {
  const WordVec even_low = zip_low(vectors[0], vectors[2]), odd_low = zip_low(vectors[1], vectors[3]);
  const WordVec even_high = zip_high(vectors[0], vectors[2]), odd_high = zip_high(vectors[1], vectors[3]);
  vectors[0] = zip_low(even_low, odd_low);
  vectors[1] = zip_high(even_low, odd_low);
  vectors[2] = zip_low(even_high, odd_high);
  vectors[3] = zip_high(even_high, odd_high);
}

TG_INLINE float total(FloatVec values) {
  const FloatQuad sums = add_quads(values), halves = sums + FloatQuad{sums[2], sums[3], sums[2], sums[3]};
  return halves[0] + halves[1];
}

// Lane i of the result is the sum of all the lanes of vector i. This takes half the work of four separate sums.
TG_INLINE FloatQuad totals(const FloatVec (&vectors)[4]) {
  const auto fold = [](FloatVec a, FloatVec b) TG_LAMBDA {
    return FloatVec(zip_low(WordVec(a), WordVec(b))) + FloatVec(zip_high(WordVec(a), WordVec(b)));
  };
  return add_quads(fold(fold(vectors[0], vectors[2]), fold(vectors[1], vectors[3])));
}

// Adding this rounds a float of magnitude under 2^22 to an integer, which is left in the sum's low bits.
constexpr float ROUNDER = 0x1.8p23f;

// Returns e^x with a relative error under 1e-5. Arguments are clamped to +-87, where the result is a normal number.
TG_INLINE FloatVec exponential(FloatVec x) {
  x = x < -87.0f ? splat(-87.0f) : x;
  x = x > 87.0f ? splat(87.0f) : x;
  const FloatVec rounded = x * 1.44269504f + ROUNDER;
  const FloatVec rest = x - (rounded - ROUNDER) * 0.693147181f;
  FloatVec series = splat(1.0f / 720);
  constexpr float TAYLOR[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  TG_UNROLL
  for (float coefficient : TAYLOR) series = series * rest + coefficient;
  return series * FloatVec((WordVec(rounded) + 127) << 23);
}

TG_INLINE FloatVec silu(FloatVec x) { return x / (1.0f + exponential(-x)); }

}  // namespace
}  // namespace tg
