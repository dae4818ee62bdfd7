// This is the SIMD layer in plain C++, for any processor. The other instruction sets do the same, quad by quad.
#pragma once

namespace tg {
namespace {

constexpr bool SHUFFLES_ARE_FAST = false;
constexpr int REGISTERS = 16;
// `Dots` needs this added to signed codes beforehand.
constexpr u32 SIGNED_BIAS = 0;

typedef u8 Bytes __attribute__((vector_size(16)));

// Quad q of the result is `quad(q)`.
template <class MakeQuad>
TG_INLINE WordVec join(MakeQuad quad) {
  return quad(0);
}

TG_INLINE WordVec repeat(Quad quad) { return quad; }
TG_INLINE WordVec zip_low(WordVec a, WordVec b) { return WordVec{a[0], b[0], a[1], b[1]}; }
TG_INLINE WordVec zip_high(WordVec a, WordVec b) { return WordVec{a[2], b[2], a[3], b[3]}; }

TG_INLINE WordVec zip_low_bytes(WordVec a, WordVec b) {
  Bytes result;
  for (int i = 0; i < 16; ++i) result[i] = Bytes(i % 2 == 0 ? a : b)[i / 2];
  return WordVec(result);
}

TG_INLINE WordVec zip_high_bytes(WordVec a, WordVec b) {
  return zip_low_bytes(WordVec{a[2], a[3]}, WordVec{b[2], b[3]});
}

template <int A0, int A1, int B0, int B1>
TG_INLINE WordVec pick_lanes(WordVec a, WordVec b) {
  return WordVec{a[A0], a[A1], b[B0], b[B1]};
}

// Each byte of `indices` is replaced by that byte of its quad of `table`; 0x80 gives zero.
TG_INLINE WordVec shuffle_bytes(WordVec table, WordVec indices) {
  Bytes result;
  for (int i = 0; i < 16; ++i) result[i] = Bytes(indices)[i] < 16 ? Bytes(table)[Bytes(indices)[i]] : 0;
  return WordVec(result);
}

// Makes the low nibbles of bytes under 128 fit to be the indices of `shuffle_bytes`, which is their only use.
TG_INLINE WordVec low_nibbles(WordVec bytes) { return fields<4>(bytes, 0); }

// These load LANES values, and widen each to a lane.
TG_INLINE IntVec load_i8s(const u8* source) {
  return IntVec{i8(source[0]), i8(source[1]), i8(source[2]), i8(source[3])};
}

TG_INLINE WordVec load_u16s(const u8* source) {
  return WordVec{load<u16>(source), load<u16>(source + 2), load<u16>(source + 4), load<u16>(source + 6)};
}

// Loads 2 * LANES bytes, and widens each to half a lane.
TG_INLINE WordVec load_u8s_as_halves(const u8* source) {
  return zip_low_bytes(WordVec{load<u32>(source), load<u32>(source + 4)}, WordVec{});
}

// Each lane holds an fp16, zero-extended.
TG_INLINE FloatVec floats_from_f16(WordVec halves) {
  return FloatVec{float_from_f16(halves[0]), float_from_f16(halves[1]), float_from_f16(halves[2]),
                  float_from_f16(halves[3])};
}

TG_INLINE FloatVec load_f16s(const u8* source) { return floats_from_f16(load_u16s(source)); }
TG_INLINE FloatVec repeat_f16(const u8* source) { return load_f16(source) - FloatVec{}; }

// Loads LANES values of E4M3, each divided by E4M3_OVER_F16.
TG_INLINE FloatVec load_e4m3s(const u8* source) { return floats_from_f16(WordVec(load_i8s(source)) << 7 & 0xbf80); }

// Loads twice as many, which on x86 takes fewer instructions than two calls.
TG_INLINE void load_e4m3s(const u8* source, FloatVec& first, FloatVec& second) {
  first = load_e4m3s(source);
  second = load_e4m3s(source + LANES);
}

// This adds a dot product of bytes to each lane of `sums`, which is complete only as `whole` returns it.
template <Range RANGE>
struct Dots {
  IntVec sums = {};

  // Activations are signed and never -128. Only this version takes signed codes whatever RANGE says.
  TG_INLINE void add(WordVec codes, WordVec activations) {
    typedef short Shorts __attribute__((vector_size(16)));
    const auto odd = [](WordVec bytes) { return Shorts(bytes) >> 8; };
    const IntVec pairs = IntVec(odd(codes) * odd(activations) + odd(codes << 8) * odd(activations << 8));
    sums += (pairs >> 16) + (IntVec(WordVec(pairs) << 16) >> 16);
  }
  TG_INLINE IntVec whole() const { return sums; }
};

// Returns a * b - c, rounded only once.
TG_INLINE FloatVec multiply_subtract(FloatVec a, FloatVec b, FloatVec c) {
  for (int i = 0; i < LANES; ++i) a[i] = __builtin_fmaf(a[i], b[i], -c[i]);
  return a;
}

TG_INLINE FloatVec larger(FloatVec a, FloatVec b) { return a > b ? a : b; }
TG_INLINE float largest(FloatVec values) {
  const FloatVec assignments = larger(values, FloatVec{values[2], values[3]});
  return assignments[0] > assignments[1] ? assignments[0] : assignments[1];
}

// Returns the sum of the quads, lane by lane.
TG_INLINE FloatQuad add_quads(FloatVec values) { return values; }

}  // namespace
}  // namespace tg
