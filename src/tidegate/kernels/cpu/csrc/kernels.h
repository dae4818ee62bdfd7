// This header declares the table of SIMD kernels, which kernels.cpp defines once for each instruction set. Every kernel
// runs on the calling thread, and `Library` spreads the calls over the thread pool.
#pragma once

#include "delta_net.h"
#include "kv_pages.h"

namespace tg {

// Scratch memory is sized in columns rounded up to this, and aligned to a cache line.
constexpr int COLUMN_PADDING = 256;
// Every format of codes multiplies so few tokens row by row, so their tasks need not be whole panels.
constexpr int GEMV_TOKENS = 4;
// A task of so many rows is whole panels on every instruction set.
constexpr int CODE_PANEL_ROWS = 32, FLOAT_PANEL_ROWS = 24;
// This many tokens hide the cost of unpacking a panel. More become further matmuls, which other threads can take.
constexpr int BATCH_TOKENS = 256;

constexpr u64 padded(int columns) { return u64(columns + COLUMN_PADDING - 1) / COLUMN_PADDING * COLUMN_PADDING; }
// Quantized activations take a byte for each column, and three floats for each 16.
constexpr u64 quantized_bytes(int columns) { return padded(columns) * 7 / 4; }
// A panel of floats is the larger kind.
constexpr u64 panel_bytes(int columns) { return FLOAT_PANEL_ROWS * padded(columns) * sizeof(float); }

// These are one token's activations. Only weights that are `Codes` need `quantized`.
struct Input {
  const float* values;
  const u8* quantized;
};

// outputs[t][r] is the dot product of inputs[t] and row r of the weights.
struct Matmul {
  Matrix weights;
  int tokens;  // There are at most BATCH_TOKENS.
  const Input* inputs;
  float* const* outputs;
};

// A task attends from some rows' queries for one KV head to that head's keys, from position `start` up to `end`. The
// arrays begin at the first of those rows and hold every head.
struct AttentionTask {
  const float* q;
  float scale;
  int rows, group, head;  // `group` query heads share the KV head.
  int sequence, first_position;
  int start, end;
  float* out;
  float* log_sums;  // This gets each softmax's log-sum-exp, which is needed when other tasks have the other keys.
};

// Heads are padded to the widest register tile. What is computed in the padding is never read.
constexpr int attention_width(int head_dim) { return (head_dim + 63) / 64 * 64; }

// Attention needs one page in fp32, and for each query a copy, its result, a page of scores and three numbers.
constexpr u64 attention_bytes(int queries, int head_dim) {
  return sizeof(float) * ((PAGE_TOKENS + 2 * queries) * attention_width(head_dim) + queries * (PAGE_TOKENS + 3));
}

struct FormatKernels {
  int id;
  bool has_codes;
  void (*multiply)(const Matmul& matmul, int first_row, int end_row, u8* panel);
  void (*dequantize_row)(Matrix weights, int row, float* out);
};

struct Kernels {
  const FormatKernels* formats;
  int format_count;
  void (*quantize)(const float* values, int columns, u8* quantized);
  void (*silu_and_mul)(float* gate, const float* up, int columns);  // This computes gate = silu(gate) * up.
  void (*attend)(const Pages& pages, const AttentionTask& task, u8* scratch);
  void (*delta_rule)(const DeltaNet& net, const DeltaTask& task, float* scratch);  // It needs `head_channels` floats.
};

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

}  // namespace tg
