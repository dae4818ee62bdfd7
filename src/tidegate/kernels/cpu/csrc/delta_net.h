// This header declares a gated delta net's operands. kernels/delta_net.py says what their fields mean.
#pragma once

#include "quant/csrc/base.h"

namespace tg {

constexpr int CONV_WIDTH = 4;
constexpr i64 EMPTY = -1, PREVIOUS = -2, NOWHERE = -1;

struct DeltaNet {
  const float *conv, *decay, *dt_bias, *norm;
  float eps;
  int key_heads, value_heads, key_dim, value_dim, is_tiled;

  TG_INLINE int head_channels() const { return 2 * key_dim + value_dim; }
  TG_INLINE u64 head_floats() const { return key_dim * value_dim + (CONV_WIDTH - 1) * head_channels(); }
};

struct Segment {
  i64 first_row, count, source, destination;
};

struct States {
  u8* pool;
  i64 pool_bytes;
  const i64* table;
  i64 table_stride, count;
};

// A task takes one value head through some rows. It starts from the head's state `source` and leaves its last one in
// `state`, which may be the same. `inputs` and `out` begin at the first of the rows, and hold every head.
struct DeltaTask {
  int head, rows;
  const float* inputs;
  i64 input_stride;
  const float* source;
  float *state, *out;
};

}  // namespace tg
