// The library's operations: each cuts its work into tasks for the kernels and runs them on the pool.
// Any thread may call them; they take turns. Bad arguments that Python cannot see cheaply throw.
#pragma once

#include "kernels.h"
#include "pool.h"
#include "scratch.h"

namespace tg {

// `FfnLayout` of layout.py, with formats as their ids.
struct FfnLayout {
  int hidden, width;
  int gate, up, down;
  u64 up_offset, down_offset, bytes;
};

// Pair p is row tokens[p] of the input and the network at addresses[p].
struct Pairs {
  int count;
  const u64* addresses;
  const i64* tokens;
};

class Library {
 public:
  Library(int threads, const Kernels& kernels) : kernels_(kernels), pool_(threads), thread_scratch_(threads) {}

  void linear(const float* x, int tokens, int format, Matrix weights, float* out, i64 out_stride);
  void expand(int format, Matrix weights, const i64* row_ids, int count, float* out);
  // Returns the number of distinct networks.
  int ffn(const float* x, int tokens, const FfnLayout& layout, Pairs pairs, float* out);

  void keep_awake(bool awake) { pool_.keep_awake(awake); }

 private:
  struct Multiplication {
    const FormatKernels* format;
    Product product;
  };

  // Consecutive entries of `order_` that go through one network.
  struct Batch {
    const u8* network;
    int first, count;
  };

  const FormatKernels& format_kernels(int id) const;
  void reserve_for_each_thread(u64 bytes);
  template <class Task>
  void for_each_row(int rows, const Task& task);
  void multiply();
  void prepare_inputs(const float* x, int columns, bool quantize);
  int sort_into_batches(Pairs pairs);
  void run_batches(const Batch* first, const Batch* end, const FfnLayout& layout, Pairs pairs, float* out);

  const Kernels& kernels_;
  Pool pool_;
  std::mutex turn_;

  // The state of the call whose turn it is, kept so that a decode step allocates nothing.
  std::vector<Scratch> thread_scratch_;
  Scratch quantized_x_, inner_, quantized_inner_;
  std::vector<int> used_tokens_, order_;
  std::vector<Batch> batches_;
  std::vector<Input> token_inputs_, inputs_;
  std::vector<float*> outputs_;
  std::vector<Multiplication> multiplications_;
};

}  // namespace tg
