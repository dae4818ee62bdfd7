// Attention for the queries of one key-value head, a page at a time with a running softmax (Dao et al., 2022).
// A page is widened to fp32 once for all those queries, and both of its products run in one register tile.
#pragma once

#include "multiply.h"

namespace tg {
namespace {

constexpr int TILE_QUERIES = 6, TILE_VECTORS = REGISTERS / 8, TILE_COLUMNS = TILE_VECTORS * LANES;
constexpr int PAGE_VECTORS = PAGE_TOKENS / LANES;
constexpr float UNSEEN = -1e30f;

// For each row: c = c * kept + a b, or just a b without `kept`. a is [rows, depth] and b is [depth, width].
template <int ROWS>
TG_INLINE void product_tile(const float* a, const float* b, float* c, const float* kept, u64 depth, u64 width) {
  Reals sums[ROWS][TILE_VECTORS];
  TG_UNROLL
  for (int row = 0; row < ROWS; ++row) {
    TG_UNROLL
    for (int i = 0; i < TILE_VECTORS; ++i) {
      sums[row][i] = kept ? kept[row] * load_reals(c + row * width + i * LANES) : Reals{};
    }
  }
  for (u64 k = 0; k < depth; ++k) {
    TG_UNROLL
    for (int row = 0; row < ROWS; ++row) {
      TG_UNROLL
      for (int i = 0; i < TILE_VECTORS; ++i) sums[row][i] += a[row * depth + k] * load_reals(b + k * width + i * LANES);
    }
  }
  TG_UNROLL
  for (int row = 0; row < ROWS; ++row) {
    TG_UNROLL
    for (int i = 0; i < TILE_VECTORS; ++i) store_reals(c + row * width + i * LANES, sums[row][i]);
  }
}

void product(const float* a, const float* b, float* c, const float* kept, int rows, int depth, int width) {
  for (int column = 0; column < width; column += TILE_COLUMNS) {
    for (int row = 0; row < rows; row += TILE_QUERIES) {
      with_constant<TILE_QUERIES>(smaller(TILE_QUERIES, rows - row), [&](auto count) {
        product_tile<count()>(a + row * depth, b + column, c + row * width + column, kept ? kept + row : nullptr, depth,
                              width);
      });
    }
  }
}

// To [PAGE_TOKENS, width]. Places outside [first, end) may hold any bytes, so they become zeros unread.
void widen_page(const Pages& pages, PageVectors stored, int first, int end, float* out, int width) {
  const int head_dim = pages.head_dim, vector_bytes = pages.vector_bytes();
  const auto widen = [&](auto element) TG_LAMBDA {
    for (int place = first; place < end; ++place) {
      const u8* codes = stored.codes + place * vector_bytes;
      for (int i = 0; i < head_dim; i += LANES) store_reals(out + place * width + i, element(codes, place, i));
    }
  };
  __builtin_memset(out, 0, first * width * sizeof(float));
  __builtin_memset(out + end * width, 0, (PAGE_TOKENS - end) * width * sizeof(float));
  switch (pages.type) {
    case KvType::BF16:
      return widen([](const u8* codes, int, int i) { return Reals(load_u16s(codes + 2 * i) << 16); });
    case KvType::FP8:
      return widen([&](const u8* codes, int place, int i) {
        return E4M3_OVER_F16 * stored.scales[place] * load_e4m3s(codes + i);
      });
    case KvType::INT8:
      return widen(
          [&](const u8* codes, int place, int i) { return stored.scales[place] * to_reals(load_i8s(codes + i)); });
  }
}

// From [PAGE_TOKENS, width] to [head_dim, PAGE_TOKENS], so that a vector of scores needs no sum across lanes.
void transpose_page(const float* keys, int width, int head_dim, float* out) {
  for (int place = 0; place < PAGE_TOKENS; place += LANES) {
    for (int dim = 0; dim < head_dim; dim += 4) {
      Words vectors[4];
      TG_UNROLL
      for (int i = 0; i < 4; ++i) {
        vectors[i] = load_quads([&](u32 quad) TG_LAMBDA {
          return reinterpret_cast<const u8*>(keys + (place + 4 * quad + i) * width + dim);
        });
      }
      transpose(vectors);
      TG_UNROLL
      for (int i = 0; i < 4; ++i) store_reals(out + (dim + i) * PAGE_TOKENS + place, Reals(vectors[i]));
    }
  }
}

// Weights too small to matter become zero, because products with them would be subnormal and slow.
TG_INLINE Reals softmax_weight(Reals below_peak) { return below_peak < -40.0f ? Reals{} : exponential(below_peak); }

struct RunningSoftmax {
  float peak, sum;

  // Turns a page's scores into weights, of which those in [first, end) count. Returns how much of the past to keep.
  TG_INLINE float take(float* scores, int first, int end) {
    const auto visible = [&](int i) TG_LAMBDA {
      const Ints place = Ints(lane_numbers()) + i * LANES;
      return (place >= first) & (place < end);
    };
    Reals peaks = splat(peak), sums = {};
    for (int i = 0; i < PAGE_VECTORS; ++i) peaks = larger(peaks, visible(i) ? load_reals(scores + i * LANES) : peaks);
    const float new_peak = largest(peaks), kept = softmax_weight(splat(peak - new_peak))[0];
    for (int i = 0; i < PAGE_VECTORS; ++i) {
      const Reals weights = visible(i) ? softmax_weight(load_reals(scores + i * LANES) - new_peak) : Reals{};
      store_reals(scores + i * LANES, weights);
      sums += weights;
    }
    *this = {new_peak, sum * kept + total(sums)};
    return kept;
  }
};

void attend(const Pages& pages, const AttentionTask& task, u8* scratch) {
  const int head_dim = pages.head_dim, width = attention_width(head_dim), count = task.rows * task.group;
  float* next = reinterpret_cast<float*>(scratch);
  const auto take = [&](int floats) { return (next += floats) - floats; };
  float *widened = take(PAGE_TOKENS * width), *keys = take(PAGE_TOKENS * width);
  float *mixed = take(count * width), *queries = take(count * width), *scores = take(count * PAGE_TOKENS);
  float* kept = take(count);
  auto* softmax = reinterpret_cast<RunningSoftmax*>(take(2 * count));

  // Where query i is among the heads of the task's rows.
  const auto head_of = [&](int i) {
    return u64(i / task.group * pages.heads + task.head) * task.group + i % task.group;
  };
  if (width != head_dim) __builtin_memset(widened, 0, PAGE_TOKENS * width * sizeof(float));
  __builtin_memset(mixed, 0, count * width * sizeof(float));
  for (int i = 0; i < count; ++i) {
    const float* q = task.q + head_of(i) * head_dim;
    for (int dim = 0; dim < head_dim; ++dim) queries[i * head_dim + dim] = task.scale * q[dim];
    softmax[i] = {UNSEEN, 0.0f};
  }

  for (int page = task.start / PAGE_TOKENS; page * PAGE_TOKENS < task.end; ++page) {
    const int base = page * PAGE_TOKENS;
    const int first = task.start > base ? task.start - base : 0, end = smaller(PAGE_TOKENS, task.end - base);
    widen_page(pages, pages.vectors(task.sequence, page, KvPart::KEYS, task.head), first, end, widened, width);
    transpose_page(widened, width, head_dim, keys);
    product(queries, keys, scores, nullptr, count, head_dim, PAGE_TOKENS);
    for (int i = 0; i < count; ++i) {
      const int position = task.first_position + i / task.group;
      const int from = pages.first_visible(position) - base;
      kept[i] =
          softmax[i].take(scores + i * PAGE_TOKENS, from > first ? from : first, smaller(end, position + 1 - base));
    }
    widen_page(pages, pages.vectors(task.sequence, page, KvPart::VALUES, task.head), first, end, widened, width);
    product(scores, widened, mixed, kept, count, PAGE_TOKENS, width);
  }

  for (int i = 0; i < count; ++i) {
    float* out = task.out + head_of(i) * head_dim;
    const float inverse = 1.0f / softmax[i].sum;
    for (int dim = 0; dim < head_dim; ++dim) out[dim] = inverse * mixed[i * width + dim];
    if (task.log_sums) task.log_sums[head_of(i)] = softmax[i].peak + __builtin_logf(softmax[i].sum);
  }
}

}  // namespace
}  // namespace tg
