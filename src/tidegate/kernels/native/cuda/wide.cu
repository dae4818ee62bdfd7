// The product for many tokens, where arithmetic is the cost. A warp unpacks 32 weight rows in its registers and
// multiplies them with the block's TOKENS tokens, which pass through shared memory a step at a time.
#include "product.cuh"

using namespace tg;

constexpr int TOKEN_TILES = TOKENS / 8, STEPS = COLUMNS / STEP;
constexpr int PIECES = STEP / 8;  // of 16 bytes, in one token's step
constexpr int COPIES = TOKENS * PIECES / (32 * WARPS);
constexpr int LANE_ROWS = GATED ? 2 : 4;  // neighbours, so that a lane's results leave in one store
static_assert(COPIES * 32 * WARPS == TOKENS * PIECES && ROWS % LANE_ROWS == 0);

// Where a lane's `quarter` of a token's step lies in a stage. Eight lanes read at once, and here share no bank.
TG_INLINE int place(int token, int lane, int quarter) {
  return token * PIECES + ((quarter * 4 + lane % 4) ^ (token % 2 * 4));
}

struct Weights {
  Held<Top> top[2];
  Held<Bottom> bottom[2];

  TG_INLINE void fetch(const Work& work, int row, int step) {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      top[m].fetch(work.top(), row + (GATED ? m : 2 * m), step);
      bottom[m].fetch(work.bottom(), row + (GATED ? m : 2 * m + 1), step);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    wide(u64 weights, i64 tokens, const Tile* tiles, const int* pairs, const u16* x, u16* out, i64 out_stride) {
  await_inputs();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Work work(weights, tokens, tiles, pairs);
  const int own_row = ((blockIdx.x * WARPS + warp) * 8 + lane / 4) * LANE_ROWS, row = min(own_row, ROWS - LANE_ROWS);
  Four<u32>* stages = dynamic_shared_memory();

  const int piece = threadIdx.x % PIECES, first_token = threadIdx.x / PIECES;
  const int target = place(first_token, piece / 8 * 2 + piece / 2 % 2, piece / 4 % 2 * 2 + piece % 2);
  u32 sources[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; ++i) sources[i] = work.input_row(first_token + i * 2 * WARPS) * COLUMNS + piece * 8;
  const auto copy_step = [&](int step) {
    if (step < STEPS) {
#pragma unroll
      for (int i = 0; i < COPIES; ++i)
        start_copy(stages + step % STAGES * TOKENS * PIECES + target + i * 32 * WARPS, x + sources[i] + step * STEP);
    }
    close_copy_group();
  };

#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) copy_step(step);
  Weights next;
  next.fetch(work, row, 0);
  float sums[2][TOKEN_TILES][4] = {};
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    const Weights now = next;
    next.fetch(work, row, min(step + 1, STEPS - 1));
    await_copy_groups<STAGES - 2>();
    __syncthreads();
    copy_step(step + STAGES - 1);
    const Four<u32>* stage = stages + step % STAGES * TOKENS * PIECES;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Run top[2] = {now.top[0].run(which), now.top[1].run(which)};
      const Run bottom[2] = {now.bottom[0].run(which), now.bottom[1].run(which)};
#pragma unroll
      for (int n = 0; n < TOKEN_TILES; ++n) {
        const Run input = join(load_16_bytes(stage + 8 * n * PIECES, place(lane / 4, lane, 2 * which)),
                               load_16_bytes(stage + 8 * n * PIECES, place(lane / 4, lane, 2 * which + 1)));
        multiply_runs(sums[0][n], top[0], bottom[0], input);
        multiply_runs(sums[1][n], top[1], bottom[1], input);
      }
    }
  }

  if (own_row >= ROWS) return;
#pragma unroll
  for (int j = 0; j < 2 * TOKEN_TILES; ++j) {
    const int n = j / 2, i = j % 2, token = 8 * n + lane % 4 * 2 + i;
    u16* result = out + work.output_row(token) * out_stride + row;
    if (token >= work.tile.count) continue;
    const float(&a)[4] = sums[0][n], (&b)[4] = sums[1][n];
    if (GATED)
      *reinterpret_cast<u32*>(result) = bf16_pair(gated(a[i], a[2 + i]), gated(b[i], b[2 + i]));
    else
      *reinterpret_cast<u64*>(result) = bf16_pair(a[i], a[2 + i]) | u64(bf16_pair(b[i], b[2 + i])) << 32;
  }
}
