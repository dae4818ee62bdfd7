// Sorts a prompt's pairs by expert, a block for each expert, and cuts the tiles of those that are on the card.
// An expert's pairs come in no fixed order, which changes no pair's result.
#include <ptx.cuh>

#include "tile.cuh"

using namespace tg;

extern "C" __global__ void group(const int* ids, i64 pair_count, const Place* places, i64 tile_tokens, int* pairs,
                                 i64* starts, Tile* tiles) {
  __shared__ int start, end;
  const int expert = blockIdx.x, tokens = tile_tokens;
  await_inputs();
  if (threadIdx.x == 0) start = 0;
  __syncthreads();
  int earlier = 0;
#pragma unroll 8
  for (int pair = threadIdx.x; pair < pair_count; pair += blockDim.x) earlier += ids[pair] < expert;
  atomicAdd(&start, earlier);
  __syncthreads();
  if (threadIdx.x == 0) end = start;
  __syncthreads();
#pragma unroll 8
  for (int pair = threadIdx.x; pair < pair_count; pair += blockDim.x)
    if (ids[pair] == expert) pairs[atomicAdd(&end, 1)] = pair;
  __syncthreads();
  if (threadIdx.x == 0) starts[expert] = start;
  if (threadIdx.x == 0 && expert == gridDim.x - 1) starts[expert + 1] = end;

  // One spare tile an expert gives each its own stretch of the table, without knowing the others' counts.
  const u64 weights = places[expert].device;
  for (int tile = threadIdx.x; tile <= end / tokens - start / tokens; tile += blockDim.x) {
    const int first = start + tile * tokens;
    tiles[start / tokens + expert + tile] = {weights, first, weights ? max(min(end - first, tokens), 0) : 0};
  }
}
