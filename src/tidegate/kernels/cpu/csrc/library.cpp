// This file runs matmuls and feed-forward networks on the thread pool. It quantizes the activations once, sorts the
// token-expert assignments by expert, and cuts each matrix into tasks of a few rows.
#include "library.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>

namespace tg {
namespace {

// A GEMV task is about 3 microseconds of Q4_K, so the threads finish within that time of each other.
constexpr int GEMV_TASK_WEIGHTS = 24 * 1024;
// This bounds the memory for the networks' intermediate activations, to 10 MB at a width of 1024.
constexpr int MAX_ASSIGNMENTS_AT_ONCE = 1024;
// Below this, quantizing rows on the calling thread is quicker than handing them out.
constexpr int ROWS_PER_TASK = 4;

void check_indices(const i64* indices, int count, int limit, const char* what) {
  for (int i = 0; i < count; ++i) {
    if (indices[i] >= 0 && indices[i] < limit) continue;
    throw std::out_of_range(what + (" " + std::to_string(indices[i])) + " is not among the " + std::to_string(limit));
  }
}

}  // namespace

void Library::linear(const float* x, int tokens, int format, Matrix weights, float* out, i64 out_stride) {
  const std::lock_guard lock(call_mutex_);
  const FormatKernels& kernels = format_kernels(format);
  token_inputs_.resize(tokens);
  used_tokens_.resize(tokens);
  std::iota(used_tokens_.begin(), used_tokens_.end(), 0);
  prepare_inputs(x, weights.columns, kernels.has_codes);

  outputs_.resize(tokens);
  for (int token = 0; token < tokens; ++token) outputs_[token] = out + token * out_stride;
  matmul_jobs_.clear();
  for (int first = 0; first < tokens; first += BATCH_TOKENS) {
    const int count = std::min(BATCH_TOKENS, tokens - first);
    matmul_jobs_.push_back({&kernels, {weights, count, &token_inputs_[first], &outputs_[first]}});
  }
  multiply();
}

void Library::get_rows(int format, Matrix weights, const i64* row_ids, int count, float* out) {
  const std::lock_guard lock(call_mutex_);
  check_indices(row_ids, count, weights.rows, "row");
  const FormatKernels& kernels = format_kernels(format);
  for_each_row(count, [&](int i) { kernels.dequantize_row(weights, row_ids[i], out + u64(i) * weights.columns); });
}

void Library::to_floats(const u16* bf16, int rows, int columns, float* out) {
  const std::lock_guard lock(call_mutex_);
  for_each_row(rows, [=](int row) {
    const u64 start = u64(row) * columns;
    std::transform(bf16 + start, bf16 + start + columns, out + start, [](u16 bits) { return float_from_bf16(bits); });
  });
}

int Library::ffn(const float* x, int tokens, const FfnLayout& layout, Assignments assignments, float* out) {
  const std::lock_guard lock(call_mutex_);
  check_indices(assignments.tokens, assignments.count, tokens, "token");
  token_inputs_.resize(tokens);
  used_tokens_.assign(assignments.tokens, assignments.tokens + assignments.count);
  std::sort(used_tokens_.begin(), used_tokens_.end());
  used_tokens_.erase(std::unique(used_tokens_.begin(), used_tokens_.end()), used_tokens_.end());
  prepare_inputs(x, layout.hidden, format_kernels(layout.gate).has_codes || format_kernels(layout.up).has_codes);

  for (int assignment = 0; assignment < assignments.count; ++assignment) {
    if (assignments.addresses[assignment] == SKIPPED)
      std::fill_n(out + u64(assignment) * layout.hidden, layout.hidden, 0.0f);
  }
  const int networks = sort_into_batches(assignments);
  const Batch* const last = batches_.data() + batches_.size();
  for (const Batch *first = batches_.data(), *end = first; first != last; first = end) {
    while (end != last && end->first + end->count - first->first <= MAX_ASSIGNMENTS_AT_ONCE) ++end;
    run_batches(first, end, layout, assignments, out);
  }
  return networks;
}

void Library::reserve_for_ffn(int tokens, const FfnLayout& layout) {
  const std::lock_guard lock(call_mutex_);
  quantized_x_.reserve<u8>(u64(tokens) * quantized_bytes(layout.hidden));
  inner_.reserve<float>(u64(MAX_ASSIGNMENTS_AT_ONCE) * 2 * layout.width);
  quantized_inner_.reserve<u8>(u64(MAX_ASSIGNMENTS_AT_ONCE) * quantized_bytes(layout.width));
}

// Fills `order_` and `batches_`, and returns the number of distinct networks.
int Library::sort_into_batches(Assignments assignments) {
  order_.resize(assignments.count);
  std::iota(order_.begin(), order_.end(), 0);
  std::sort(order_.begin(), order_.end(), [&](int a, int b) {
    return std::pair(assignments.addresses[a], a) < std::pair(assignments.addresses[b], b);
  });
  batches_.clear();
  int networks = 0;
  for (int entry = 0; entry < assignments.count && assignments.addresses[order_[entry]] != SKIPPED; ++entry) {
    const u8* network = reinterpret_cast<const u8*>(assignments.addresses[order_[entry]]);
    if (network == nullptr) throw std::invalid_argument("a network's address is null");
    const bool is_new = batches_.empty() || batches_.back().network != network;
    if (is_new || batches_.back().count == BATCH_TOKENS) batches_.push_back({network, entry, 0});
    ++batches_.back().count;
    networks += is_new;
  }
  return networks;
}

void Library::run_batches(const Batch* first, const Batch* end, const FfnLayout& layout, Assignments assignments,
                          float* out) {
  const FormatKernels &gate = format_kernels(layout.gate), &up = format_kernels(layout.up);
  const FormatKernels& down = format_kernels(layout.down);
  const int* order = &order_[first->first];
  const int count = end[-1].first + end[-1].count - first->first;
  const u64 width = layout.width, quantized_width = quantized_bytes(layout.width);
  float* inner = inner_.reserve<float>(count * 2 * width);
  u8* quantized = quantized_inner_.reserve<u8>(count * quantized_width);
  inputs_.resize(count);
  outputs_.resize(2 * count);
  float **gates = outputs_.data(), **ups = gates + count;

  const auto add = [&](const Batch& batch, const FormatKernels& format, Matrix weights, float** outputs) {
    const int at = batch.first - first->first;
    matmul_jobs_.push_back({&format, {weights, batch.count, &inputs_[at], outputs + at}});
  };

  for (int i = 0; i < count; ++i) {
    inputs_[i] = token_inputs_[assignments.tokens[order[i]]];
    gates[i] = inner + i * 2 * width;
    ups[i] = gates[i] + width;
  }
  matmul_jobs_.clear();
  for (const Batch* batch = first; batch != end; ++batch) {
    add(*batch, gate, {batch->network, layout.width, layout.hidden}, gates);
    add(*batch, up, {batch->network + layout.up_offset, layout.width, layout.hidden}, ups);
  }
  multiply();

  for_each_row(count, [&](int i) {
    kernels_.silu_and_mul(gates[i], ups[i], layout.width);
    if (down.has_codes) kernels_.quantize(gates[i], layout.width, quantized + i * quantized_width);
  });

  for (int i = 0; i < count; ++i) {
    inputs_[i] = {gates[i], quantized + i * quantized_width};
    outputs_[i] = out + u64(order[i]) * layout.hidden;
  }
  matmul_jobs_.clear();
  for (const Batch* batch = first; batch != end; ++batch) {
    add(*batch, down, {batch->network + layout.down_offset, layout.hidden, layout.width}, outputs_.data());
  }
  multiply();
}

// Fills the entries of `token_inputs_` that `used_tokens_` names.
void Library::prepare_inputs(const float* x, int columns, bool quantize) {
  const int count = used_tokens_.size();
  const u64 stride = quantize ? quantized_bytes(columns) : 0;
  u8* quantized = quantized_x_.reserve<u8>(count * stride);
  const auto row = [&](int i) { return x + u64(used_tokens_[i]) * columns; };
  for (int i = 0; i < count; ++i) token_inputs_[used_tokens_[i]] = {row(i), quantized + i * stride};
  if (quantize) for_each_row(count, [&](int i) { kernels_.quantize(row(i), columns, quantized + i * stride); });
}

// Runs `matmul_jobs_`, whose matrices all have one shape.
void Library::multiply() {
  if (matmul_jobs_.empty()) return;
  const Matrix shape = matmul_jobs_.front().matmul.weights;
  const bool is_gemv = std::all_of(matmul_jobs_.begin(), matmul_jobs_.end(), [](const MatmulJob& one) {
    return one.format->has_codes && one.matmul.tokens <= GEMV_TOKENS;
  });
  const int panel_rows = matmul_jobs_.front().format->has_codes ? CODE_PANEL_ROWS : FLOAT_PANEL_ROWS;
  const int task_rows = is_gemv ? divide_up(GEMV_TASK_WEIGHTS, shape.columns) : panel_rows;
  const int tasks_each = divide_up(shape.rows, task_rows);
  reserve_for_each_thread(panel_bytes(shape.columns));
  const MatmulJob* jobs = matmul_jobs_.data();
  Scratch* panels = thread_scratch_.data();
  pool_.run(matmul_jobs_.size() * tasks_each, [=](int task, int thread) {
    const MatmulJob& one = jobs[task / tasks_each];
    const int first_row = task % tasks_each * task_rows;
    one.format->multiply(one.matmul, first_row, std::min(first_row + task_rows, shape.rows), panels[thread].data<u8>());
  });
}

template <class Task>
void Library::for_each_row(int rows, const Task& task) {
  pool_.run(divide_up(rows, ROWS_PER_TASK), [&](int index, int) {
    for (int row = index * ROWS_PER_TASK; row < std::min(rows, (index + 1) * ROWS_PER_TASK); ++row) task(row);
  });
}

void Library::reserve_for_each_thread(u64 bytes) {
  for (Scratch& scratch : thread_scratch_) scratch.reserve<u8>(bytes);
}

const FormatKernels& Library::format_kernels(int id) const {
  for (int i = 0; i < kernels_.format_count; ++i) {
    if (kernels_.formats[i].id == id) return kernels_.formats[i];
  }
  throw std::invalid_argument("no format has the id " + std::to_string(id));
}

}  // namespace tg
