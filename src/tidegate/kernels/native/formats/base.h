// What every weight format shares. These headers are compiled by NVRTC for the GPU and by the host's compiler for
// the CPU, so they include no system header.
//
// A format is a struct with one function, `read(matrix, row, column)`, which returns the 16 weights that start at
// `column`, a multiple of 16: as `Codes` if they are small integers under a scale, as `Floats` if not.
#pragma once

#ifdef __CUDACC__
#define TG_INLINE __device__ __forceinline__
#define TG_TABLE __device__ const
#else
#define TG_INLINE inline __attribute__((always_inline))
#define TG_TABLE inline constexpr
#endif

namespace tg {

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct Matrix {
  const u8* data;  // aligned to 16 bytes
  int rows, columns;
};

// Weight i is scale * (signed byte i of words) + offset.
struct Codes {
  u32 words[4];
  float scale, offset;
};

struct Floats {
  float values[16];
};

template <class T>
struct alignas(sizeof(T) * 4) Four {
  T at[4];
};

// `address` is aligned for T.
template <class T>
TG_INLINE T load(const u8* address) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 16) {
    // In one piece, and marked to leave the caches first: weights are read once, unlike activations and code.
    Four<u32> v;
    asm("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];"
        : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
        : "l"(address));
    return reinterpret_cast<const T&>(v);
  } else {
    return *reinterpret_cast<const T*>(address);
  }
#else
  T value;
  __builtin_memcpy(&value, address, sizeof(T));
  return value;
#endif
}

TG_INLINE float float_from_bits(u32 bits) {
#ifdef __CUDACC__
  return __uint_as_float(bits);
#else
  return load<float>(reinterpret_cast<const u8*>(&bits));
#endif
}

TG_INLINE float float_from_bf16(u16 bits) { return float_from_bits(u32(bits) << 16); }

TG_INLINE float float_from_f16(u16 bits) {
#ifdef __CUDACC__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#elif defined(__F16C__)
  typedef short Halves __attribute__((vector_size(16)));
  return __builtin_ia32_vcvtph2ps(Halves{short(bits)})[0];
#elif defined(__aarch64__)
  return load<__fp16>(reinterpret_cast<const u8*>(&bits));
#else
  const u32 magnitude = u32(bits & 0x7fff) << 13;
  const float value = (bits & 0x7c00) == 0x7c00 ? float_from_bits(magnitude | 0x7f800000)
                                                : float_from_bits(magnitude) * 0x1p112f;
  return bits & 0x8000 ? -value : value;
#endif
}

TG_INLINE float load_f16(const u8* address) { return float_from_f16(load<u16>(address)); }

// The place of a weight in row-major order.
TG_INLINE u64 index_of(Matrix m, int row, int column) { return u64(u32(row)) * u32(m.columns) + u32(column); }

// What a format derives from when it stores each run of WEIGHTS weights as a block of BYTES bytes.
template <u32 WEIGHTS, u32 BYTES>
struct Blocks {
  static constexpr u32 BLOCK_WEIGHTS = WEIGHTS, BLOCK_BYTES = BYTES;

  static TG_INLINE const u8* block_at(Matrix m, int row, int column) {
    return m.data + (u64(u32(row)) * (u32(m.columns) / WEIGHTS) + u32(column) / WEIGHTS) * BYTES;
  }

  // Which of its block's groups of 16 starts at `column`.
  static TG_INLINE u32 group_at(int column) { return u32(column) % WEIGHTS / 16; }
};

}  // namespace tg
