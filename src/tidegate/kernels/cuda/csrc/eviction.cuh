// This header chooses the slots that the expert cache evicts: those whose experts have the lowest decayed count of
// uses.
//
// All counts decay alike, so none is updated as time passes. A priority holds a count's logarithm on the scale of a
// clock that ticks once for each layer: doubling the count adds HALF_LIFE ticks, and so does a use that much later.
#pragma once
#include "moe_tables.cuh"

namespace tg {

// A slot with this priority is reused before any that decoding has used. Only empty slots come earlier.
constexpr i64 EVICT_FIRST = 1;
constexpr int HALF_LIFE = 8 * MOE_LAYERS;  // docs/performance.md compares other choices.
// A prompt uses most experts of every layer. Those of the layers that it has yet to reach therefore count 16 times
// over, so that it seldom evicts an expert that it must then fetch again.
constexpr int LATER_LAYER_BONUS = 4 * HALF_LIFE;
constexpr int SLOT_BITS = 22;
constexpr u64 NO_SLOT = ~0ull;

// Adds one use to an expert's count. A use in every step keeps the count under 16, and the result below `now`.
TG_INLINE i64 priority_after_use(i64 priority, i64 now) {
  const i64 one_use = now - 4 * HALF_LIFE;
  return min(one_use + i64(HALF_LIFE * __log2f(1 + exp2f(float(priority - one_use) / HALF_LIFE)) + 0.5f), now - 1);
}

// These are the slots among which one layer looks for victims.
struct Candidates {
  const Slot* slots;
  const i64* priorities;
  int count;
  bool is_for_prompt;
  int first_later_expert;  // This is the next layer's first.
};

// Returns the lowest priority of this thread's slots, above the slot's number. Slots that this layer uses have the
// priority `now`, and slots that the cache does not hold have a higher one, so neither is returned.
TG_INLINE u64 own_lowest(const Candidates& candidates, i64 now) {
  u64 lowest = NO_SLOT;
#pragma unroll 8
  for (int slot = threadIdx.x; slot < candidates.count; slot += THREADS) {
    const i64 priority = candidates.priorities[slot];
    const bool is_later = candidates.is_for_prompt && candidates.slots[slot].owner >= candidates.first_later_expert;
    lowest = min(lowest, priority < now ? u64(priority + is_later * LATER_LAYER_BONUS) << SLOT_BITS | slot : NO_SLOT);
  }
  return lowest;
}

// Writes `count` slots to `victims`, lowest first, and -1 for each that cannot be found. All THREADS threads call this
// together. Each offers only the lowest of its own slots, an approximation whose cost does not grow with `count`.
TG_INLINE void find_victims(const Candidates& candidates, i64 now, int count, int* victims) {
  __shared__ u64 offers[THREADS];
  const u64 offer = offers[threadIdx.x] = own_lowest(candidates, now);
  if (threadIdx.x < count) victims[threadIdx.x] = -1;
  __syncthreads();
  if (offer != NO_SLOT) {
    int lower = 0;
    // With few victims wanted, almost every warp learns within a few batches that its offers are too high.
    for (int first = 0; first < THREADS && lower < count; first += 32) {
#pragma unroll
      for (int other = 0; other < 32; ++other) lower += offers[first + other] < offer;
    }
    if (lower < count) victims[lower] = int(offer & ((1 << SLOT_BITS) - 1));
  }
  __syncthreads();
}

}  // namespace tg
