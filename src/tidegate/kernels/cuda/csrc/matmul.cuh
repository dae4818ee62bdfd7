// This header holds what the GEMV and GEMM kernels share. Both compute out = x W^T, or, when GATED, out = silu(x Top^T)
// * (x Bottom^T). Top fills the upper 8 rows of an MMA's 16 and Bottom the lower 8. They are the gate and up
// projections when GATED, and otherwise the same matrix.
//
// cuda/matmul.py defines the constants. Top and Bottom are formats, at TOP_OFFSET and BOTTOM_OFFSET from the weights'
// address, and each matrix is [ROWS, COLUMNS]. A thread block has WARPS warps and takes at most TOKENS tokens. If
// ROUTED, blockIdx.y names a tile of one expert's assignments, and ASSIGNMENTS_PER_INPUT of those read the same row of
// x. TOP_CHUNKS and BOTTOM_CHUNKS size the staging buffers (see staging.cuh), and FRAGMENT_STRIDE is
// packed_weights.cuh's.
#pragma once
#include "staging.cuh"
#include "moe_tables.cuh"

namespace tg {

// This says which weights and which tokens the thread block multiplies.
struct BlockWork {
  Tile tile;
  const int* assignments;

  TG_INLINE BlockWork(u64 weights, i64 tokens, const Tile* tiles, const int* assignments, int index)
      : assignments(assignments) {
    if (ROUTED) {
      // This load bypasses the L1 cache, where a block that PDL started early could find the previous layer's tiles.
      const uint4 words = __ldcg(reinterpret_cast<const uint4*>(tiles) + index);
      tile = {words.x | u64(words.y) << 32, int(words.z), int(words.w)};
    } else {
      tile = {weights, index * TOKENS, min(int(tokens) - index * TOKENS, TOKENS)};
    }
  }

  TG_INLINE Matrix top() const { return {global_address(tile.weights + TOP_OFFSET), ROWS, COLUMNS}; }
  TG_INLINE Matrix bottom() const { return {global_address(tile.weights + BOTTOM_OFFSET), ROWS, COLUMNS}; }

  // Past the tile's end these repeat its last token, whose results are then not stored.
  TG_INLINE u32 output_row(int token) const {
    const int entry = tile.first + min(token, tile.count - 1);
    return ROUTED ? __ldcg(assignments + entry) : entry;
  }
  TG_INLINE u32 input_row(int token) const { return output_row(token) / ASSIGNMENTS_PER_INPUT; }
};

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
