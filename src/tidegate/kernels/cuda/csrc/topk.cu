// This kernel turns the router's logits into each token's TOP_K of EXPERTS experts, best first, and their top-k
// weights. A thread block takes each token, with a thread for each expert. The logits come as SPLITS partial sums.
//
// A decode step waits for this kernel, so it avoids TOP_K rounds of finding a maximum. It finds a threshold that few
// experts reach, and each of those then counts the better ones.
#include "warp.cuh"

using namespace tg;

constexpr int WARPS = (EXPERTS + 31) / 32;

// Returns an integer that sorts as the float does, and is never 0.
TG_INLINE u32 sortable(float value) {
  const u32 bits = __float_as_uint(value);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

// Returns this thread's expert's probability. Every warp computes the whole denominator.
TG_INLINE float softmax(float logit) {
  __shared__ float logits[32 * WARPS];
  logits[threadIdx.x] = logit;
  __syncthreads();
  float peak = logit, sum = 0.0f;
  for (int id = threadIdx.x % 32; id < EXPERTS; id += 32) peak = fmaxf(peak, logits[id]);
  peak = warp_max(peak);
  for (int id = threadIdx.x % 32; id < EXPERTS; id += 32) sum += expf(logits[id] - peak);
  return expf(logit - peak) / warp_sum(sum);
}

// Returns a key that at least TOP_K of the block's keys reach, because each warp has its share of such keys.
TG_INLINE u32 threshold_of(u32 key) {
  __shared__ u32 thresholds[WARPS];
  u32 threshold = __reduce_max_sync(FULL_MASK, key);
#pragma unroll
  for (int found = WARPS; found < TOP_K; found += WARPS)
    threshold = __reduce_max_sync(FULL_MASK, key < threshold ? key : 0);
  if (threadIdx.x % 32 == 0) thresholds[threadIdx.x / 32] = threshold;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) threshold = min(threshold, thresholds[warp]);
  return threshold;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    topk(const float* logits, const float* bias, int* ids, float* topk_weights) {
  __shared__ u64 candidates[EXPERTS];
  __shared__ float chosen_scores[TOP_K];
  __shared__ int candidate_count;
  const int id = threadIdx.x, token = blockIdx.x, column = min(id, EXPERTS - 1);
  const float own_bias = bias ? bias[column] : 0.0f;
  if (id == 0) candidate_count = 0;
  pdl_launch_dependents();
  pdl_wait();

  float logit = 0.0f;
#pragma unroll
  for (int split = 0; split < SPLITS; ++split) logit += logits[(token * SPLITS + split) * EXPERTS + column];
  if (SOFTCAP > 0) logit = SOFTCAP * tanhf(logit / SOFTCAP);
  // A bias is added to the probability. Without one, the logits are in the same order, and only the chosen ones need
  // the softmax.
  const bool scores_are_logits = SOFTMAX && !bias;
  const float score = scores_are_logits ? logit : SOFTMAX ? softmax(logit) : 1.0f / (1.0f + expf(-logit));

  const u32 key = id < EXPERTS ? sortable(score + own_bias) : 0;
  const u64 unique_key = u64(key) << 32 | u32(~id);  // Among equal scores, the lowest id comes first.
  const bool is_candidate = key >= threshold_of(key) && id < EXPERTS;
  if (is_candidate) candidates[atomicAdd(&candidate_count, 1)] = unique_key;
  __syncthreads();
  if (is_candidate) {
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < candidate_count; ++other) rank += candidates[other] > unique_key;
    if (rank < TOP_K) ids[token * TOP_K + rank] = id, chosen_scores[rank] = score;
  }
  __syncthreads();

  if (id >= 32) return;
  float weight = id < TOP_K ? chosen_scores[id] : 0.0f;
  if (scores_are_logits && id < TOP_K) weight = expf(weight - chosen_scores[0]);
  const float total = warp_sum(weight);
  if (id < TOP_K) topk_weights[token * TOP_K + id] = SCALE * weight / total;
}
