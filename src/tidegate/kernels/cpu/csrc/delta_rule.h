// This header runs one value head of a gated delta net through a segment's rows, one at a time. kernels/delta_net.py
// has the mathematics, and kernels/layout.py the state's layout.
#pragma once

#include "matmul.h"

namespace tg {
namespace {

constexpr int STATE_VECTORS = 4;  // S is updated this many vectors of columns at a time.
constexpr float L2_EPS = 1e-6f;
constexpr float MIN_LOG_DECAY = -40.0f;  // A stronger decay becomes zero, because subnormal products would be slow.

TG_INLINE float dot_floats(const float* a, const float* b, int count) {
  FloatVec sums = {};
  for (int i = 0; i < count; i += LANES) sums += load_floats(a + i) * load_floats(b + i);
  return total(sums);
}

TG_INLINE void scale_floats(float* x, float scale, int count) {
  for (int i = 0; i < count; i += LANES) store_floats(x + i, scale * load_floats(x + i));
}

// These are one row's inputs to the recurrence. q and k have their final lengths.
struct DeltaRow {
  const float *q, *k, *v;
  float beta, decay;
};

// Writes some columns of the next S to `next`, which may be `s`, and the same columns of the output.
template <int VECTORS>
TG_INLINE void update_columns(const DeltaRow& row, int column, int key_dim, int value_dim, const float* s, float* next,
                              float* out) {
  FloatVec u[VECTORS] = {}, sums[VECTORS] = {};
  for (int key = 0; key < key_dim; ++key) {
    TG_UNROLL
    for (int i = 0; i < VECTORS; ++i) u[i] += row.k[key] * load_floats(s + key * value_dim + column + i * LANES);
  }
  TG_UNROLL
  for (int i = 0; i < VECTORS; ++i) u[i] = row.beta * (load_floats(row.v + column + i * LANES) - row.decay * u[i]);
  const float decay = row.decay;
  for (int key = 0; key < key_dim; ++key) {
    const float q = row.q[key], k = row.k[key];
    TG_UNROLL
    for (int i = 0; i < VECTORS; ++i) {
      const int at = key * value_dim + column + i * LANES;
      const FloatVec updated = decay * load_floats(s + at) + k * u[i];
      store_floats(next + at, updated);
      sums[i] += q * updated;
    }
  }
  TG_UNROLL
  for (int i = 0; i < VECTORS; ++i) store_floats(out + column + i * LANES, sums[i]);
}

// Convolves `count` channels of a row. `past` and `next_past`, which may be the same, have `width` floats for each row.
TG_INLINE void convolve(const float* x, const float* taps, int count, int width, const float* past, float* next_past,
                        float* out) {
  for (int i = 0; i < count; i += LANES) {
    // A quad of each vector takes one channel's four weights, so that the transpose leaves one tap in each vector.
    WordVec weights[CONV_WIDTH];
    TG_UNROLL
    for (int j = 0; j < CONV_WIDTH; ++j) {
      weights[j] = load_quads(
          [&](u32 quad) TG_LAMBDA { return reinterpret_cast<const u8*>(taps + CONV_WIDTH * (i + 4 * quad + j)); });
    }
    transpose(weights);
    FloatVec sum = FloatVec(weights[0]) * load_floats(past + i);
    TG_UNROLL
    for (int tap = 1; tap < CONV_WIDTH; ++tap) {
      const FloatVec input = load_floats(tap + 1 < CONV_WIDTH ? past + tap * width + i : x + i);
      store_floats(next_past + (tap - 1) * width + i, input);
      sum += FloatVec(weights[tap]) * input;
    }
    store_floats(out + i, silu(sum));
  }
}

void delta_rule(const DeltaNet& net, const DeltaTask& task, float* scratch) {
  const int key_dim = net.key_dim, value_dim = net.value_dim, head = task.head, width = net.head_channels();
  const int key_head = net.is_tiled ? head % net.key_heads : head / (net.value_heads / net.key_heads);
  const int key_width = net.key_heads * key_dim, value_width = net.value_heads * value_dim;
  const int q_channel = key_head * key_dim, v_channel = 2 * key_width + head * value_dim;
  float *q = scratch, *k = q + key_dim, *v = k + key_dim;

  for (int index = 0; index < task.rows; ++index) {
    const float *state = index ? task.state : task.source, *x = task.inputs + index * task.input_stride;
    const auto convolve_part = [&](int channel, int count, float* part) {
      const int past = key_dim * value_dim + (part - scratch);
      convolve(x + channel, net.conv + CONV_WIDTH * channel, count, width, state + past, task.state + past, part);
    };
    convolve_part(q_channel, key_dim, q);
    convolve_part(key_width + q_channel, key_dim, k);
    convolve_part(v_channel, value_dim, v);
    scale_floats(q, 1.0f / __builtin_sqrtf((dot_floats(q, q, key_dim) + L2_EPS) * key_dim), key_dim);
    scale_floats(k, 1.0f / __builtin_sqrtf(dot_floats(k, k, key_dim) + L2_EPS), key_dim);

    const float *z = x + value_width + v_channel, *gates = x + 2 * (key_width + value_width) + head;
    const float alpha = gates[net.value_heads] + net.dt_bias[head];
    const float log_decay = net.decay[head] * (alpha > 20.0f ? alpha : __builtin_log1pf(__builtin_expf(alpha)));
    const DeltaRow row{q, k, v, 1.0f / (1.0f + __builtin_expf(-gates[0])),
                       log_decay < MIN_LOG_DECAY ? 0.0f : __builtin_expf(log_decay)};
    float* out = task.out + u64(index) * value_width + head * value_dim;
    for (int column = 0; column < value_dim; column += STATE_VECTORS * LANES) {
      with_constant<STATE_VECTORS>(smaller(STATE_VECTORS, (value_dim - column) / LANES), [&](auto vectors) {
        update_columns<vectors()>(row, column, key_dim, value_dim, state, task.state, out);
      });
    }

    const float inverse = 1.0f / __builtin_sqrtf(dot_floats(out, out, value_dim) / value_dim + net.eps);
    for (int i = 0; i < value_dim; i += LANES)
      store_floats(out + i, inverse * load_floats(out + i) * load_floats(net.norm + i) * silu(load_floats(z + i)));
  }
}

}  // namespace
}  // namespace tg
