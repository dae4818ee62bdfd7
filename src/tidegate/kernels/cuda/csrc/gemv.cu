// This is the GEMV kernel, for decoding, where reading the weights is the whole cost. A thread block takes ROW_TILES
// times 16 weight rows, and its WARPS divide the columns among them (split-K) and add their sums in shared memory. Each
// lane issues the loads of UNROLL K steps before it uses any of them, which hides the latency of VRAM.
#include "matmul.cuh"

using namespace tg;

constexpr int TOKEN_TILES = TOKENS / 8, TILES = ROW_TILES * TOKEN_TILES;
constexpr int ROUNDS = COLUMNS / K_STEP / WARPS / UNROLL;
static_assert(ROUNDS * UNROLL * WARPS * K_STEP == COLUMNS && (UNROLL & (UNROLL - 1)) == 0);
static_assert(ROW_TILES == 1 || !IS_STAGED);
// A small dense matmul waits for little but x, so it loads all of x at once. The others gain more from the registers.
constexpr bool PRELOADS_X = !ROUTED && ROW_TILES == 1;

TG_INLINE void store(float* out, float value) { *out = value; }
TG_INLINE void store(u16* out, float value) { *out = u16(bf16_pair(value, 0)); }

// Under PDL, a kernel may load weights before it waits, but a routed one must first wait for its tiles. The down
// projection need not, because the gate and up projections before it have already waited for the same tiles.
constexpr bool WAITS_FOR_TILES = ROUTED && GATED;

TG_INLINE void pdl_wait_and_launch() {
  pdl_wait();
  pdl_launch_dependents();
}

TG_INLINE void multiply(const BlockWork& work, const u16* x, Output* out, i64 out_stride) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto top_row = [&](int m) { return int(blockIdx.x * ROW_TILES + m) * (GATED ? 8 : 16) + lane / 4; };
  const auto bottom_row = [&](int m) { return top_row(m) + (GATED ? 0 : 8); };
  const u16* inputs[TOKEN_TILES];
#pragma unroll
  for (int n = 0; n < TOKEN_TILES; ++n)
    inputs[n] = x + work.input_row(8 * n + lane / 4) * COLUMNS + u32(lane_column(0));

  float sums[TILES][4] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const u32 first = (round * WARPS + warp) * UNROLL;
    RowPair<UNROLL> rows[ROW_TILES];
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m)
      rows[m].fetch(work, min(top_row(m), ROWS - 1), min(bottom_row(m), ROWS - 1), first, dynamic_shared_memory());
    if (round == 0) prepare_formats();
    if (!WAITS_FOR_TILES && round == 0) pdl_wait_and_launch();
    const auto input = [&](int n, int i) {
      return load_fragment(inputs[n] + first * K_STEP + (i / 2 * K_STEP + i % 2 * FRAGMENT_STRIDE));
    };
    Fragment preloaded[2 * UNROLL];
    if (PRELOADS_X) {
#pragma unroll
      for (int i = 0; i < 2 * UNROLL; ++i) preloaded[i] = input(0, i);
    }
    if (IS_STAGED) cp_async_commit(), cp_async_wait<0>();
    __syncwarp();  // This also keeps the compiler from moving each load down to its use.
#pragma unroll
    for (int i = 0; i < 2 * UNROLL; ++i) {
      Fragment top[ROW_TILES], bottom[ROW_TILES];
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m)
        top[m] = rows[m].top.step(i / 2).fragment(i % 2), bottom[m] = rows[m].bottom.step(i / 2).fragment(i % 2);
#pragma unroll
      for (int n = 0; n < TOKEN_TILES; ++n) {
        const Fragment columns = PRELOADS_X && n == 0 ? preloaded[i] : input(n, i);
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m) mma_fragments(sums[m * TOKEN_TILES + n], top[m], bottom[m], columns);
      }
    }
    if (IS_STAGED) __syncwarp();  // Every lane must read its staged weights before they are overwritten.
  }

  __shared__ Four<float> partial[WARPS][TILES][32];
#pragma unroll
  for (int t = 0; t < TILES; ++t) partial[warp][t][lane] = {{sums[t][0], sums[t][1], sums[t][2], sums[t][3]}};
  __syncthreads();
  for (int t = warp; t < TILES; t += WARPS) {
    const int top = top_row(t / TOKEN_TILES), bottom = bottom_row(t / TOKEN_TILES);
    float total[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * WARPS; ++i) total[i % 4] += partial[i / 4][t][lane].at[i % 4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = t % TOKEN_TILES * 8 + lane % 4 * 2 + i;
      if (token >= work.tile.count) continue;
      Output* row = out + work.output_row(token) * out_stride;
      if (top < ROWS) store(row + top, GATED ? gated(total[i], total[2 + i]) : top_result(total[i]));
      if (!GATED && bottom < ROWS) store(row + bottom, bottom_result(total[2 + i]));
    }
  }
}

// A block without tokens leaves at once. Only those of the first tile wait, so that PDL keeps the kernels in order.
TG_INLINE void skip(const BlockWork& work, Output* out, i64 out_stride) {
  if (WAITS_FOR_TILES || (blockIdx.y > 0 && !work.is_skipped)) return;
  pdl_wait_and_launch();
  const int row = blockIdx.x * ROW_TILES * 16 + threadIdx.x;
  if (work.is_skipped && threadIdx.x < ROW_TILES * 16) store(out + blockIdx.y * out_stride + row, 0.0f);
}

// With TAKES_SEVERAL_TILES, the grid has fewer rows than the table has tiles, and its blocks take the tiles in turn.
// The table's unused entries come last.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    gemv(u64 weights, i64 count, const Tile* tiles, const int* assignments, const u16* x, Output* out, i64 out_stride) {
  if (WAITS_FOR_TILES) pdl_wait_and_launch();
  for (int index = blockIdx.y;;) {
    const BlockWork work(weights, count, tiles, assignments, index);
    if (ROUTED && work.tile.count == 0) return skip(work, out, out_stride);
    multiply(work, x, out, out_stride);
    if (!TAKES_SEVERAL_TILES || (index += gridDim.y) >= count) return;
    __syncthreads();
  }
}
