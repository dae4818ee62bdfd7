// This header holds what the GEMV and GEMM kernels share. Both compute out = x W^T, or, when GATED, out = silu(x Top^T)
// * (x Bottom^T). Top fills the upper 8 rows of an MMA's 16 and Bottom the lower 8. They are the gate and up
// projections when GATED, and otherwise the same matrix.
//
// cuda/matmul.py defines the constants. Top and Bottom are formats, at TOP_OFFSET and BOTTOM_OFFSET from the weights'
// address, and each matrix is [ROWS, COLUMNS]. A thread block has WARPS warps and takes at most TOKENS tokens. If
// ROUTED, ASSIGNMENTS_PER_INPUT assignments read the same row of x (see block_work.cuh). TOP_CHUNKS and BOTTOM_CHUNKS
// size the staging buffers (see staging.cuh), and FRAGMENT_STRIDE is packed_weights.cuh's.
#pragma once
#include "staging.cuh"
#include "block_work.cuh"

namespace tg {

constexpr bool IS_STAGED = TOP_CHUNKS + BOTTOM_CHUNKS > 0;
constexpr int LINE_CHUNKS = 8 * WARPS * (TOP_CHUNKS + BOTTOM_CHUNKS);  // This stages one RowPair of every lane.

// These are the two weight rows that a lane contributes to one `mma`.
template <int STEPS>
struct RowPair {
  RowSlice<Top, STEPS, TOP_CHUNKS> top;
  RowSlice<Bottom, STEPS, BOTTOM_CHUNKS> bottom;

  TG_INLINE void fetch(const BlockWork& work, u32 top_row, u32 bottom_row, u32 first_step, Four<u32>* lines) {
    top.fetch(work.top(), top_row, first_step, lines + threadIdx.x / 4 * TOP_CHUNKS);
    bottom.fetch(work.bottom(), bottom_row, first_step,
                 lines + 8 * WARPS * TOP_CHUNKS + threadIdx.x / 4 * BOTTOM_CHUNKS);
  }
};

TG_INLINE void prepare_formats() {
  prepare<32 * WARPS>(static_cast<GroupOf<Top>*>(nullptr));
  if (Bottom::ID != Top::ID) prepare<32 * WARPS>(static_cast<GroupOf<Bottom>*>(nullptr));
}

// These turn a sum over a format's fragments into the true one.
TG_INLINE float top_result(float sum) { return sum * fragment_unit(static_cast<GroupOf<Top>*>(nullptr)); }
TG_INLINE float bottom_result(float sum) { return sum * fragment_unit(static_cast<GroupOf<Bottom>*>(nullptr)); }

TG_INLINE float gated(float top_sum, float bottom_sum) {
  const float gate = top_result(top_sum);
  return quotient(gate, 1.0f + __expf(-gate)) * bottom_result(bottom_sum);
}

}  // namespace tg
