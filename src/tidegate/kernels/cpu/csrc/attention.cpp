// This file applies RoPE, writes keys and values to the paged KV cache, and spreads attention over the thread pool. A
// decode row's keys are split among tasks, whose results are then merged, as in Flash-Decoding.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "library.h"

namespace tg {
namespace {

// With this many queries, converting a page to fp32 costs a few percent, and they still fit in the cache.
constexpr int TASK_QUERIES = 128;
// A decode row's keys are split, so that there is work for more threads than there are heads.
constexpr int MAX_SPLITS = 16, MIN_SPLIT_TOKENS = 2 * PAGE_TOKENS;

void check_pages(const Pages& pages, i64 sequence, i64 start, i64 end) {
  if (sequence < 0 || sequence >= pages.sequences || start < 0 || end > i64(pages.table_width) * PAGE_TOKENS) {
    throw std::out_of_range("a row lies outside the page table");
  }
  for (int page = start / PAGE_TOKENS; page * PAGE_TOKENS < end; ++page) {
    const i64 at = pages.page_start(sequence, page);
    if (at < 0 || at + pages.page_bytes > pages.pool_bytes) throw std::out_of_range("a page lies outside the pool");
  }
}

// Drops the low `dropped` bits of a float, rounding to the nearest and ties to even.
u32 rounded_bits(float value, int dropped) {
  u32 bits;
  std::memcpy(&bits, &value, sizeof bits);
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

u8 e4m3_from_float(float value) {
  const float magnitude = std::fabs(value);
  const u32 code =
      magnitude < 0x1p-6f ? std::lrint(magnitude * 0x1p9f) : rounded_bits(magnitude, 20) - ((127 - 7) << 3);
  return std::signbit(value) << 7 | code;
}

void store_vector(const Pages& pages, const float* vector, PageVectors stored, int slot) {
  const int count = pages.head_dim;
  u8* codes = stored.codes + slot * pages.vector_bytes();
  if (pages.type == KvType::F32) {
    std::copy_n(vector, count, reinterpret_cast<float*>(codes));
    return;
  }
  if (pages.type == KvType::BF16) {
    std::transform(vector, vector + count, reinterpret_cast<u16*>(codes), [](float x) { return rounded_bits(x, 16); });
    return;
  }
  float peak = 1e-20f;
  for (int i = 0; i < count; ++i) peak = std::max(peak, std::fabs(vector[i]));
  const bool is_fp8 = pages.type == KvType::FP8;
  const float scale = stored.scales[slot] = peak / (is_fp8 ? 448.0f : 127.0f);
  for (int i = 0; i < count; ++i)
    codes[i] = is_fp8 ? e4m3_from_float(vector[i] / scale) : std::lrint(vector[i] / scale);
}

float softplus(float z) { return z > 20.0f ? z : std::log1p(std::exp(z)); }
float sigmoid(float z) { return 1.0f / (1.0f + std::exp(-z)); }

// Merges a head's results over `count` splits of the keys, which lie `heads` heads apart.
void merge_splits(const float* results, const float* log_sums, int count, u64 heads, int head_dim, float* out) {
  float weights[MAX_SPLITS], peak = log_sums[0], sum = 0.0f;
  for (int split = 1; split < count; ++split) peak = std::max(peak, log_sums[split * heads]);
  for (int split = 0; split < count; ++split) sum += weights[split] = std::exp(log_sums[split * heads] - peak);
  std::fill_n(out, head_dim, 0.0f);
  for (int split = 0; split < count; ++split)
    add_scaled(out, weights[split] / sum, results + split * heads * head_dim, head_dim);
}

}  // namespace

void Library::rope_and_cache(const Projections& x, const Rotation& rotation, const BatchRows& rows, const Pages& pages,
                             float* q_out) {
  const std::lock_guard lock(call_mutex_);
  const int head_dim = pages.head_dim;
  for (int row = 0; row < rows.count; ++row) {
    check_pages(pages, rows.sequences[row], rows.positions[row], rows.positions[row] + 1);
  }
  if (std::any_of(rotation.partners, rotation.partners + head_dim,
                  [&](int dim) { return dim < 0 || dim >= head_dim; })) {
    throw std::out_of_range("a rotation names a dimension outside the head");
  }
  reserve_for_each_thread(2 * head_dim * sizeof(float));

  pool_.run(rows.count, [&](int row, int thread) {
    float *normed = thread_scratch_[thread].data<float>(), *key = normed + head_dim;
    const float *cos = rotation.cos + u64(row) * head_dim, *sin = rotation.sin + u64(row) * head_dim;
    const auto rotate = [&](const float* head, const float* norm, float* out) {
      if (norm) rms_norm(head, norm, x.eps, head_dim, normed);
      const float* source = norm ? normed : head;
      for (int i = 0; i < head_dim; ++i) out[i] = source[i] * cos[i] + source[rotation.partners[i]] * sin[i];
    };
    for (int head = 0; head < x.query_heads; ++head) {
      rotate(x.q[row] + head * head_dim, x.q_norm, q_out + (u64(row) * x.query_heads + head) * head_dim);
    }
    const int sequence = rows.sequences[row], page = rows.positions[row] / PAGE_TOKENS;
    const int slot = rows.positions[row] % PAGE_TOKENS;
    for (int head = 0; head < pages.heads; ++head) {
      rotate(x.k[row] + head * head_dim, x.k_norm, key);
      store_vector(pages, key, pages.vectors(sequence, page, KvPart::KEYS, head), slot);
      store_vector(pages, x.v[row] + head * head_dim, pages.vectors(sequence, page, KvPart::VALUES, head), slot);
    }
  });
}

void Library::attend(const Queries& queries, const BatchRows& rows, const Pages& pages, float* out) {
  const std::lock_guard lock(call_mutex_);
  const int group = queries.heads / pages.heads, head_dim = pages.head_dim;
  const int task_rows = divide_up(TASK_QUERIES, group);
  const u64 row_floats = u64(queries.heads) * head_dim;
  plan_splits(rows, pages, task_rows);
  const u64 partial_splits = first_splits_.back();
  float* partials = partials_.reserve<float>(partial_splits * (row_floats + queries.heads));
  float* log_sums = partials + partial_splits * row_floats;

  reserve_for_each_thread(attention_bytes(task_rows * group, head_dim));
  pool_.run(pages.heads * splits_.size(), [&](int task, int thread) {
    const u64 index = task % splits_.size();
    const KvSplit& split = splits_[index];
    const bool is_partial = index < partial_splits;
    kernels_.attend(
        pages,
        {queries.q + split.first_row * row_floats, queries.scale, split.rows, group, int(task / splits_.size()),
         int(rows.sequences[split.first_row]), int(rows.positions[split.first_row]), split.start, split.end,
         is_partial ? partials + index * row_floats : out + split.first_row * row_floats,
         is_partial ? log_sums + index * queries.heads : nullptr},
        thread_scratch_[thread].data<u8>());
  });

  const auto activation = [&](float z) { return queries.is_sigmoid ? sigmoid(z) : softplus(z); };
  pool_.run(rows.count * pages.heads, [&](int task, int) {
    const int row = task / pages.heads, first_head = task % pages.heads * group;
    for (int head = first_head; head < first_head + group; ++head) {
      float* result = out + row * row_floats + head * head_dim;
      if (row < rows.decode_rows) {
        const u64 first = u64(first_splits_[row]) * queries.heads + head;
        merge_splits(partials + first * head_dim, log_sums + first, first_splits_[row + 1] - first_splits_[row],
                     queries.heads, head_dim, result);
      }
      if (queries.gates_per_head == 1) {
        const float gate = activation(queries.gate[row][head]);
        for (int i = 0; i < head_dim; ++i) result[i] *= gate;
      } else if (queries.gates_per_head == head_dim) {
        for (int i = 0; i < head_dim; ++i) result[i] *= activation(queries.gate[row][head * head_dim + i]);
      }
    }
  });
}

// Fills `splits_`. The decode rows' come first: row r has those from first_splits_[r] up to first_splits_[r + 1].
void Library::plan_splits(const BatchRows& rows, const Pages& pages, int task_rows) {
  const auto check_rows = [&](i64 first, i64 count) {
    if (first < 0 || count < 0 || first + count > rows.count) throw std::out_of_range("a block lies outside the rows");
    if (count == 0) return;
    const i64 position = rows.positions[first];
    check_pages(pages, rows.sequences[first], position < 0 ? position : pages.first_visible(position),
                position + count);
  };
  splits_.clear();
  first_splits_.assign(1, 0);
  for (int row = 0; row < rows.decode_rows; ++row) {
    check_rows(row, 1);
    const int start = pages.first_visible(rows.positions[row]), end = rows.positions[row] + 1;
    const int base = start / PAGE_TOKENS * PAGE_TOKENS;
    const int length = std::max(MIN_SPLIT_TOKENS, divide_up(end - base, MAX_SPLITS * PAGE_TOKENS) * PAGE_TOKENS);
    for (int at = base; at < end; at += length)
      splits_.push_back({row, 1, std::max(at, start), std::min(at + length, end)});
    first_splits_.push_back(splits_.size());
  }
  for (int block = 0; block < rows.block_count; ++block) {
    check_rows(rows.blocks[2 * block], rows.blocks[2 * block + 1]);
    const int first = rows.blocks[2 * block], end = first + rows.blocks[2 * block + 1];
    for (int row = first; row < end; row += task_rows) {
      const int count = std::min(task_rows, end - row), position = rows.positions[row];
      if (position != rows.positions[first] + row - first || rows.sequences[row] != rows.sequences[first]) {
        throw std::invalid_argument("a block's rows are not consecutive positions of one sequence");
      }
      splits_.push_back({row, count, pages.first_visible(position), position + count});
    }
  }
}

}  // namespace tg
