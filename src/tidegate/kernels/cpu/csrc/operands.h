// This header declares the structs that the library's operations take. cpu/bindings.py declares all but `Assignments`
// too, and kernels/operands.py and kernels/layout.py say what their fields mean. A pointer to something absent is null.
#pragma once

#include "kv_pages.h"

namespace tg {

struct FfnLayout {
  int hidden, width;
  int gate, up, down;  // These are the ids of the three matrices' formats.
  u64 up_offset, down_offset, bytes;
};

constexpr u64 SKIPPED = ~0ull;

// Assignment i sends row tokens[i] of the input through the network at addresses[i]. If that address is SKIPPED, the
// result is zero.
struct Assignments {
  int count;
  const u64* addresses;
  const i64* tokens;
};

// This is a view of some columns of a wider array.
struct Columns {
  const float* data;
  i64 stride;

  const float* operator[](int row) const { return data + row * stride; }
};

struct ResidualUpdate {
  float scale;
  int top_k;
  const float *dense, *expert_outputs, *topk_weights;
};

struct Router {
  const float* bias;
  int experts, top_k, is_softmax;
  float softcap, scale;
};

struct Projections {
  Columns q, k, v;
  const float *q_norm, *k_norm;
  float eps;
  int query_heads;
};

struct Rotation {
  const float *cos, *sin;
  const int* partners;
};

struct Queries {
  const float* q;
  Columns gate;
  int heads, gates_per_head;  // A head has no gate, one gate, or one for each element.
  float scale;
  int is_sigmoid;  // Otherwise the gate goes through softplus.
};

struct BatchRows {
  const i64 *positions, *sequences, *blocks;
  int count, decode_rows, block_count;
};

}  // namespace tg
