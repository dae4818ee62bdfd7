// This is the GEMM kernel, for prefill, where arithmetic is the bottleneck. Each warp dequantizes 32 weight rows in its
// registers and multiplies them with the thread block's tokens on the tensor cores. The tokens pass through shared
// memory one K step at a time, in a cp.async pipeline of STAGES stages. The compiler leaves enough registers for
// BLOCKS_PER_SM thread blocks to share an SM.
//
// x must be in MMA order: within each K step, its pairs of columns are permuted to match the order in which the lanes
// hold their weight fragments. A GATED matmul writes its result in that order too, ready for the down projection.
#include "matmul.cuh"

using namespace tg;

constexpr int STEPS = COLUMNS / K_STEP, THREADS = 32 * WARPS;
constexpr int CHUNKS = K_STEP / 8;        // One token's K step is this many chunks of 16 bytes.
constexpr int LANE_ROWS = GATED ? 2 : 4;  // A lane's rows are adjacent, so one store writes its results.
constexpr int MIN_TILE_TOKENS = 32;
constexpr int SLICE_STEPS = IS_STAGED ? 2 : 1;  // This many K steps are fetched at once.
static_assert(STEPS % SLICE_STEPS == 0 && (STAGES == 2 || !IS_STAGED),
              "staged weights arrive with the next step's tokens");

// Returns the column of x that stands at this even position in MMA order.
TG_INLINE int column_at(int position) {
  const int pair = position % K_STEP / 2;
  return position - position % K_STEP + (pair & 2) * 32 + (pair & 1) * 16 + pair / 32 * 32 + pair / 4 % 8 * 2;
}

// Returns where a token's chunk lies in a stage. A stage has a panel for each of the K step's two fragments, and a
// panel has a line of 128 bytes for each token. The chunks of a line follow Hopper's 128-byte swizzle, which also
// avoids bank conflicts among eight tokens.
template <int COUNT>
TG_INLINE int swizzled(int token, int chunk) {
  return (chunk / 8 * COUNT + token) * 8 + (chunk % 8 ^ token % 8);
}

struct Weights {
  PackedWeights<Top> top[2];
  PackedWeights<Bottom> bottom[2];
};

// This holds a lane's four weight rows, which are fetched one K step before their use.
struct PrefetchedRows {
  RowPair<SLICE_STEPS> pairs[2];

  TG_INLINE void fetch(const BlockWork& work, int row, int step) {
    Four<u32>* lines = dynamic_shared_memory() + STAGES * TOKENS * CHUNKS;
#pragma unroll
    for (int m = 0; m < 2; ++m)
      pairs[m].fetch(work, row + (GATED ? m : 2 * m), row + (GATED ? m : 2 * m + 1), step, lines + m * LINE_CHUNKS);
  }

  TG_INLINE Weights take(int index) const {
    return {{pairs[0].top.step(index), pairs[1].top.step(index)},
            {pairs[0].bottom.step(index), pairs[1].bottom.step(index)}};
  }
};

template <int COUNT>
TG_INLINE void multiply_panel(float (&sums)[2][COUNT / 8][4], const Weights& weights, int which,
                              const Four<u32>* panel) {
  // With only 32 tokens, `wgmma` pays only if other thread blocks can run while this one waits for it.
  if constexpr (HAS_WGMMA && (COUNT >= 64 || BLOCKS_PER_SM > 1)) {
#pragma unroll
    for (int m = 0; m < 2; ++m)
      wgmma(sums[m], weights.top[m].fragment(which).pairs, weights.bottom[m].fragment(which).pairs, panel);
  } else {
    const Fragment top[2] = {weights.top[0].fragment(which), weights.top[1].fragment(which)};
    const Fragment bottom[2] = {weights.bottom[0].fragment(which), weights.bottom[1].fragment(which)};
    const int token = threadIdx.x % 8, chunk = threadIdx.x % 32 / 8;
#pragma unroll
    for (int n = 0; n < COUNT / 8; ++n) {
      const Fragment x = join(ldmatrix_x4(panel + 64 * n + swizzled<COUNT>(token, chunk)),
                              ldmatrix_x4(panel + 64 * n + swizzled<COUNT>(token, chunk + 4)));
      mma_fragments(sums[0][n], top[0], bottom[0], x);
      mma_fragments(sums[1][n], top[1], bottom[1], x);
    }
  }
}

// `sources` gives each token's offset in x, and `results` its row of `out`. A tile that is at most half full uses a
// smaller COUNT.
template <int COUNT>
TG_INLINE void multiply(const BlockWork& work, const u16* x, const u32* sources, const u32* results, u16* out) {
  if constexpr (COUNT > MIN_TILE_TOKENS) {
    if (work.tile.count <= COUNT / 2) return multiply<COUNT / 2>(work, x, sources, results, out);
  }
  const int out_column = (blockIdx.x * THREADS + threadIdx.x) / 4 * LANE_ROWS;
  const int row = GATED ? column_at(out_column) : min(out_column, ROWS - LANE_ROWS);
  Four<u32>* stages = dynamic_shared_memory();
  const auto copy_step = [&](int step) {
    const int chunk = threadIdx.x % CHUNKS, token = threadIdx.x / CHUNKS;
    Four<u32>* target = stages + step % STAGES * COUNT * CHUNKS + swizzled<COUNT>(token, chunk);
    if (step < STEPS) {
#pragma unroll
      for (int later = 0; later < COUNT; later += THREADS / CHUNKS)
        cp_async(target + 8 * later, x + (sources[token + later] + step * K_STEP + chunk * 8));
    }
  };

  PrefetchedRows prefetched;
  prefetched.fetch(work, row, 0);
  __syncthreads();
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) copy_step(step), cp_async_commit();
  float sums[2][COUNT / 8][4] = {};
#pragma unroll 2
  for (int step = 0; step < STEPS; ++step) {
    cp_async_wait<STAGES - 2>();
    fence_proxy_async();
    __syncthreads();
    const Weights now = prefetched.take(step % SLICE_STEPS);
    copy_step(step + STAGES - 1);
    if (!IS_STAGED) {
      cp_async_commit();
      prefetched.fetch(work, row, min(step + 1, STEPS - 1));
    } else {
      __syncwarp();  // Every lane has now read its staged weights.
      if (step % SLICE_STEPS == SLICE_STEPS - 1 && step + 1 < STEPS) prefetched.fetch(work, row, step + 1);
      cp_async_commit();
    }
    __syncwarp();  // This keeps the compiler from moving those loads down to their use.
#pragma unroll
    for (int which = 0; which < 2; ++which)
      multiply_panel<COUNT>(sums, now, which, stages + step % STAGES * COUNT * CHUNKS + swizzled<COUNT>(0, 8 * which));
  }

  if (out_column >= ROWS) return;
#pragma unroll
  for (int j = 0; j < COUNT / 4; ++j) {
    const int n = j / 2, i = j % 2, token = 8 * n + threadIdx.x % 4 * 2 + i;
    u16* result = out + i64(results[token]) * ROWS + out_column;
    const float (&a)[4] = sums[0][n], (&b)[4] = sums[1][n];
    if (GATED) {
      const u32 pair = bf16_pair(gated(a[i], a[2 + i]), gated(b[i], b[2 + i]));
      if (token < work.tile.count) *reinterpret_cast<u32*>(result) = pair;
    } else if (token < work.tile.count) {
      const auto pair = [&](const float (&sum)[4]) { return bf16_pair(top_result(sum[i]), bottom_result(sum[2 + i])); };
      *reinterpret_cast<u64*>(result) = pair(a) | u64(pair(b)) << 32;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm(u64 weights, i64 tokens, const Tile* tiles, const int* assignments, const u16* x, u16* out) {
  pdl_wait();
  const BlockWork work(weights, tokens, tiles, assignments, blockIdx.y);
  if (work.tile.count == 0) return;
  // These are kept in shared memory because registers are scarce.
  __shared__ u32 sources[TOKENS], results[TOKENS];
  if (threadIdx.x < TOKENS) {
    sources[threadIdx.x] = work.input_row(threadIdx.x) * COLUMNS;
    results[threadIdx.x] = work.output_row(threadIdx.x);
  }
  prepare_formats();
  multiply<TOKENS>(work, x, sources, results, out);
}
