// This header decides which of a layer's cache misses the CPU computes, so that it finishes together with PCIe. Both
// are timed in every layer, so the split follows the size of the step and the machine's load without the host's help.
#pragma once
#include "moe_tables.cuh"

namespace tg {

// Above this share, PCIe would bring almost nothing into the cache.
constexpr float MAX_CPU_SHARE = 0.9f;
// The average speed covers about this many bytes: dozens of decode layers, or the last two layers of a prompt.
constexpr float AVERAGED_BYTES = 256e6f;
// A side that has been slow gets little work, and so little chance to show that it has recovered. Its speed therefore
// drifts back to the one measured at start-up, over about this many layers.
constexpr float RECOVERY_LAYERS = 4096;

// Folds the last layer's measurement into the average, and clears it.
TG_INLINE Meter updated(Meter meter) {
  const float surprise_ns = float(meter.nanoseconds) - meter.ns_per_byte * meter.bytes;
  float ns_per_byte = meter.ns_per_byte + surprise_ns / fmaxf(2 * meter.bytes, AVERAGED_BYTES);
  ns_per_byte -= fmaxf(ns_per_byte - meter.startup_ns_per_byte, 0.0f) / RECOVERY_LAYERS;
  return {0, 0, ns_per_byte, meter.startup_ns_per_byte};
}

TG_INLINE CpuSplit updated(CpuSplit split) {
  return {updated(split.pcie), updated(split.cpu), split.token_cost, split.fixed_share};
}

// Returns the CPU's time for these experts and assignments, in units of one expert with one token.
TG_INLINE float cpu_work(const CpuSplit& split, int experts, int assignments) {
  return experts + split.token_cost * (assignments - experts);
}

// Returns whether the CPU can do this work while PCIe carries so many experts. A tie goes to PCIe, which also fills the
// cache.
TG_INLINE bool cpu_keeps_up(const CpuSplit& split, float work, int fetches) {
  const float balanced = split.pcie.ns_per_byte / (split.pcie.ns_per_byte + split.cpu.ns_per_byte);
  const float share = split.fixed_share < 0 ? fminf(balanced, MAX_CPU_SHARE) : split.fixed_share;
  return (1 - share) * work <= share * fetches + 0.45f;
}

// Returns how many experts PCIe can carry in this time, up to `limit`.
TG_INLINE int fetches_within(const CpuSplit& split, i64 nanoseconds, int limit) {
  return int(fminf(float(nanoseconds) / (split.pcie.ns_per_byte * EXPERT_BYTES) + 0.5f, limit));
}

}  // namespace tg
