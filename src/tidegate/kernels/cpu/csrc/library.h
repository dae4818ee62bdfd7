// This header declares the CPU back end's operations. Each cuts its work into tasks for the SIMD kernels and runs them
// on the thread pool. Any thread may call them, and a mutex runs the calls one at a time. They throw on the bad
// arguments that Python cannot check cheaply.
#pragma once

#include "host_cache.h"
#include "kernels.h"
#include "operands.h"
#include "thread_pool.h"
#include "scratch.h"

namespace tg {

inline int divide_up(int count, int size) { return (count + size - 1) / size; }
void add_scaled(float* sum, float scale, const float* values, int count);
void rms_norm(const float* x, const float* weight, float eps, int count, float* out);  // `count` is a multiple of 16.

class Library {
 public:
  Library(int threads, const Kernels& kernels) : kernels_(kernels), pool_(threads), thread_scratch_(threads) {}

  // These are in library.cpp.
  void linear(const float* x, int tokens, int format, Matrix weights, float* out, i64 out_stride);
  void get_rows(int format, Matrix weights, const i64* row_ids, int count, float* out);
  void to_floats(const u16* bf16, int rows, int columns, float* out);
  // Returns the number of distinct networks.
  int ffn(const float* x, int tokens, const FfnLayout& layout, Assignments assignments, float* out);
  // Allocates now the scratch memory that `ffn` would need for so many tokens.
  void reserve_for_ffn(int tokens, const FfnLayout& layout);

  // These are in attention.cpp.
  void rope_and_cache(const Projections& x, const Rotation& rotation, const BatchRows& rows, const Pages& pages,
                      float* q_out);
  void attend(const Queries& queries, const BatchRows& rows, const Pages& pages, float* out);

  // This is in delta_net.cpp.
  void delta_net(const DeltaNet& net, Columns inputs, int rows, const Segment* segments, int entries,
                 const States& states, float* out);

  // These are in norm_and_topk.cpp.
  void add_norm(float* residual, int tokens, int hidden, const ResidualUpdate& update, const float* weight, float eps,
                float* out);
  void topk_experts(const float* logits, int tokens, const Router& router, i64* ids, float* topk_weights);

  // These are in host_cache.cpp. `locate` writes each expert's address, or SKIPPED, which is valid until the next call.
  // It reads missing experts into the least recently used slots, and with `evict_first` they are also the next to be
  // evicted. `mapped` may be null.
  void locate(HostCache& cache, ExpertIds wanted, bool evict_first, u64* host, u64* mapped);
  void read(const HostCache& cache, ExpertIds wanted, const u64* targets);

  void keep_awake(bool awake) { pool_.keep_awake(awake); }

 private:
  struct MatmulJob {
    const FormatKernels* format;
    Matmul matmul;
  };

  // A batch is consecutive entries of `order_` that go through one network.
  struct Batch {
    const u8* network;
    int first, count;
  };

  // A split is consecutive rows of one sequence, and the range of keys that one task attends to for them.
  struct KvSplit {
    int first_row, rows;
    int start, end;
  };

  const FormatKernels& format_kernels(int id) const;
  void reserve_for_each_thread(u64 bytes);
  template <class Task>
  void for_each_row(int rows, const Task& task);
  void multiply();
  void prepare_inputs(const float* x, int columns, bool quantize);
  int sort_into_batches(Assignments assignments);
  void run_batches(const Batch* first, const Batch* end, const FfnLayout& layout, Assignments assignments, float* out);
  void plan_splits(const BatchRows& rows, const Pages& pages, int task_rows);
  void add_reads(const HostCache& cache, const HostExpert& expert, u64 target);
  void run_reads();

  const Kernels& kernels_;
  ThreadPool pool_;
  std::mutex call_mutex_;

  // The current call works in these. They are kept between calls, so that a step allocates nothing.
  std::vector<Scratch> thread_scratch_;
  Scratch quantized_x_, inner_, quantized_inner_, partials_;
  std::vector<int> used_tokens_, order_, first_splits_, chain_starts_;
  std::vector<KvSplit> splits_;
  std::vector<Batch> batches_;
  std::vector<Input> token_inputs_, inputs_;
  std::vector<float*> outputs_;
  std::vector<MatmulJob> matmul_jobs_;
  std::vector<FileRead> reads_;
};

}  // namespace tg
