// The border between the library and its arithmetic, which kernels.cpp supplies once for each instruction set.
// Every kernel runs on the calling thread.
#pragma once

#include "../formats/base.h"

namespace tg {

// Scratch memory is sized in columns rounded up to this, and aligned to a cache line.
constexpr int COLUMN_PADDING = 256;
// With more tokens than this, unpacking a panel of rows into scratch memory first pays for itself.
constexpr int FEW_TOKENS = 4;
constexpr int PANEL_ROWS = 24;

constexpr u64 padded(int columns) { return u64(columns + COLUMN_PADDING - 1) / COLUMN_PADDING * COLUMN_PADDING; }
// A byte for each column, and two floats for each 16.
constexpr u64 quantized_bytes(int columns) { return padded(columns) * 3 / 2; }
constexpr u64 panel_bytes(int columns) { return PANEL_ROWS * padded(columns) * sizeof(float); }

// One token's activations. `quantized` is needed only by weights that are `Codes`.
struct Input {
  const float* values;
  const u8* quantized;
};

// outputs[t][r] = (row r of weights) . inputs[t]
struct Product {
  Matrix weights;
  int tokens;
  const Input* inputs;
  float* const* outputs;
};

struct FormatKernels {
  int id;
  bool has_codes;
  void (*multiply)(const Product& product, int first_row, int end_row, u8* panel);
  void (*expand)(Matrix weights, int row, float* out);
};

struct Kernels {
  const FormatKernels* formats;
  int format_count;
  void (*quantize)(const float* values, int columns, u8* quantized);
  void (*activate)(float* gate, const float* up, int columns);  // gate = silu(gate) * up
};

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

}  // namespace tg
