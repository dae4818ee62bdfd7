// This header holds the tables that describe a layer's routed work, and the expert cache, to the MoE kernels.
// cuda/dispatch.py declares the same tables. An assignment is one token and one of its top-k experts, and is numbered
// token * top_k + rank.
#pragma once
#include <ptx.cuh>

namespace tg {

// A tile is some assignments to one expert: `count` entries of the list sorted by expert, from `first` on.
struct alignas(16) Tile {
  u64 weights;
  int first, count;
};

struct ExpertLocation {
  u64 device;  // This is its address in VRAM, or 0 if it is not there.
  u64 mapped;  // This is the host's copy as the GPU addresses it, or 0 if that is not pinned.
  u64 host;
  i64 slot;  // This is negative if the expert is not in VRAM, or is resident and so never evicted.
  i64 priority;  // This counts its uses, whether it was cached or not (see eviction.cuh).
};

struct Slot {
  u64 address;
  i64 owner;  // This indexes the experts' locations, and is negative when the slot is empty.
};

// This says what the rows of the step are. The host writes it before the step.
struct StepRows {
  i64 real;  // Later rows only pad a graph, and are not computed.
  // These rows are a prompt's, except its last few. Their experts say little about what decoding will need, so the
  // cache does not keep them.
  i64 prompt_begin, prompt_end;

  TG_INLINE bool has_prompt() const { return prompt_begin < prompt_end; }
  TG_INLINE bool is_in_prompt(int row) const { return row >= prompt_begin && row < prompt_end; }
};

// This tracks the speed of PCIe or of the CPU. `bytes` and `nanoseconds` are the last layer's, which the next dispatch
// folds into the average.
struct Meter {
  float bytes;
  u32 nanoseconds;
  float ns_per_byte, startup_ns_per_byte;
};

// This decides which misses the CPU computes (see cpu_split.cuh).
struct CpuSplit {
  Meter pcie, cpu;
  float token_cost;   // Each further token of an expert adds this fraction of the first one's time on the CPU.
  float fixed_share;  // This is negative unless the CPU's share is fixed.
};

struct CacheState {
  StepRows rows;
  CpuSplit split;
  i64 clock, hits, fetches, on_cpu;
  u64 dispatch_nanoseconds;  // This is when the last layer's misses became known.
};

struct Copy {
  u64 source, target;
};

struct CpuAssignment {
  u64 weights;  // This is the expert's address in host memory.
  i64 assignment;
};

// These entries follow the count in memory. The host allocates room for as many as there can be.
template <class Entry>
struct alignas(16) List {
  i64 count;

  TG_INLINE Entry& operator[](int index) { return reinterpret_cast<Entry*>(this + 1)[index]; }
};

}  // namespace tg
