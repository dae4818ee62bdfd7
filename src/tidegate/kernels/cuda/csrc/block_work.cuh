// This header says which weights and which tokens a thread block of a matmul multiplies. There are three cases:
// - A dense matmul takes consecutive tokens.
// - If ROUTED, the block takes a tile of one expert's assignments, from the table that `dispatch.cu` wrote.
// - If it also READS_IDS, there is no table, which saves a step of a few tokens the wait for that kernel. All experts
//   are then in VRAM, EXPERT_BYTES apart. Each assignment has a block, which looks for its expert among the router's
//   ids. The first assignment to an expert takes all of them, and the others' blocks have nothing to do.
#pragma once
#include "moe_tables.cuh"
#include "warp.cuh"

namespace tg {

struct BlockWork {
  Tile tile;
  const int* assignments;
  u64 same_expert = 0;      // If READS_IDS, this has a bit for each assignment to the block's expert.
  bool is_skipped = false;  // If READS_IDS, a negative id asks for a row of zeros.

  // `count` is the number of tokens, of tiles or of ids, and `assignments` holds the ids if READS_IDS.
  TG_INLINE BlockWork(u64 weights, i64 count, const Tile* tiles, const int* assignments, int index)
      : assignments(assignments) {
    if (READS_IDS) {
      const int lane = threadIdx.x % 32;
      const int low = lane < count ? load(assignments + lane) : -1;
      const int high = lane + 32 < count ? load(assignments + lane + 32) : -1;
      const int expert = __shfl_sync(FULL_MASK, index < 32 ? low : high, index % 32);
      same_expert = __ballot_sync(FULL_MASK, low == expert) | u64(__ballot_sync(FULL_MASK, high == expert)) << 32;
      is_skipped = expert < 0;
      const bool is_first = !is_skipped && __ffsll(same_expert) - 1 == index;
      tile = {weights + u64(expert) * EXPERT_BYTES, 0, is_first ? __popcll(same_expert) : 0};
    } else if (ROUTED) {
      const uint4 words = load(reinterpret_cast<const uint4*>(tiles) + index);
      tile = {words.x | u64(words.y) << 32, int(words.z), int(words.w)};
    } else {
      tile = {weights, index * TOKENS, min(int(count) - index * TOKENS, TOKENS)};
    }
  }

  TG_INLINE Matrix top() const { return {global_address(tile.weights + TOP_OFFSET), ROWS, COLUMNS}; }
  TG_INLINE Matrix bottom() const { return {global_address(tile.weights + BOTTOM_OFFSET), ROWS, COLUMNS}; }

  // Past the tile's end these repeat its last token, whose results are then not stored.
  TG_INLINE u32 output_row(int token) const {
    const int entry = tile.first + min(token, tile.count - 1);
    if (!READS_IDS) return ROUTED ? load(assignments + entry) : entry;
    u64 later = same_expert;
    for (int earlier = 0; earlier < entry; ++earlier) later &= later - 1;
    return __ffsll(later) - 1;
  }
  TG_INLINE u32 input_row(int token) const { return output_row(token) / ASSIGNMENTS_PER_INPUT; }

  // Every warp reads the same few words, which the L1 cache serves best. But the down projection reads them before
  // `pdl_wait`, when that cache may still hold the previous layer's.
  template <class T>
  TG_INLINE static T load(const T* address) {
    return GATED ? *address : __ldcg(address);
  }
};

}  // namespace tg
