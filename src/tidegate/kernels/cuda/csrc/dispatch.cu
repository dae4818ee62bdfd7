// This kernel turns one layer's top-k expert ids into work, for a step of any size and without the host's help. It
// sorts the assignments by expert and cuts them into tiles of at most TILE_TOKENS. When CACHED, it also looks the
// experts up in the cache, and splits the misses between the CPU and PCIe, for which it evicts slots. For a prompt,
// it also chooses some of the next layer's experts to prefetch.
//
// The first block does all of that, with a thread for each of the EXPERTS. The order of the experts, and of one
// expert's assignments, is whatever the atomics make it, which changes no assignment's result.
#include <ptx.cuh>

#include "cpu_split.cuh"
#include "eviction.cuh"

using namespace tg;

static_assert(EXPERTS <= THREADS);
// An expert that decoding is likely to need counts as having this many more tokens, so that PCIe brings it in.
constexpr int KEEP_BONUS = 4;
constexpr int UNROLL = IS_FOR_GEMM ? 16 : 1;

// This is what the step's rows ask of each expert.
struct Demand {
  int count[EXPERTS];
  int first_assignment[EXPERTS];
  bool is_worth_keeping[EXPERTS];
};

// These are the lengths of the lists that the threads append to.
struct Lengths {
  int sorted, hit_tiles, fetched_tiles, misses, on_cpu, next_layers_misses;
};

// An assignment with a negative expert id is skipped: it is in no tile, and its row of `expert_outputs`, of
// OUTPUT_CHUNKS times 16 bytes, is zero. A warp writes each row, in the blocks after the first if there are any.
TG_INLINE void clear_skipped(const int* ids, int assignment_count, void* expert_outputs) {
  const int first_block = gridDim.x > 1, warps = (gridDim.x - first_block) * THREADS / 32;
  const int warp = ((blockIdx.x - first_block) * THREADS + threadIdx.x) / 32;
  for (int assignment = warp; assignment < assignment_count; assignment += warps)
    if (ids[assignment] < 0)
      for (int chunk = threadIdx.x % 32; chunk < OUTPUT_CHUNKS; chunk += 32)
        store_16_bytes(expert_outputs, assignment * OUTPUT_CHUNKS + chunk, {});
}

// Calls `visit(assignment, expert id)` for each of the real rows' assignments that is not skipped, and ends with a
// barrier. A thread loads UNROLL ids before it uses any, since the compiler moves no load past an atomic.
template <class Visit>
TG_INLINE void for_each_assignment(const int* ids, int assignment_count, const StepRows& rows, Visit visit) {
  for (int round = 0; round < assignment_count; round += UNROLL * THREADS) {
    int chosen[UNROLL];
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const int assignment = round + i * THREADS + threadIdx.x;
      chosen[i] = assignment < assignment_count && assignment / TOP_K < rows.real ? ids[assignment] : -1;
    }
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (chosen[i] >= 0) visit(round + i * THREADS + threadIdx.x, chosen[i]);
    __syncthreads();
  }
}

TG_INLINE void count_demand(const int* ids, int assignment_count, const StepRows& rows, Demand& demand) {
  for_each_assignment(ids, assignment_count, rows, [&](int assignment, int id) {
    atomicAdd(&demand.count[id], 1);
    if (!CACHED) return;
    atomicMin(&demand.first_assignment[id], assignment);
    if (!rows.is_in_prompt(assignment / TOP_K)) demand.is_worth_keeping[id] = true;
  });
}

TG_INLINE void append_tiles(Tile* tiles, int& length, u64 weights, int first, int count) {
  Tile* next = tiles + atomicAdd(&length, (count + TILE_TOKENS - 1) / TILE_TOKENS);
  for (int done = 0; done < count; done += TILE_TOKENS)
    *next++ = {weights, first + done, min(count - done, TILE_TOKENS)};
}

// The matmuls are launched for all `capacity` tiles, and skip the empty ones.
TG_INLINE void pad_tiles(Tile* tiles, int length, int capacity) {
  for (int tile = length + threadIdx.x; tile < capacity; tile += THREADS) tiles[tile] = {};
}

// This is a miss's place among the layer's misses, in the order in which the CPU would take them.
struct MissRank {
  int experts, assignments;  // These count the misses up to and including this one.
};

// The CPU starts with the experts that are not pinned, which only it can reach, and goes on with those that have the
// fewest tokens. Among equals it takes those that the router ranked last, which are the least likely to recur.
TG_INLINE MissRank rank_misses(bool is_miss, bool is_pinned, const Demand& demand, int& miss_count) {
  __shared__ u64 keys[EXPERTS];
  __shared__ int counts[EXPERTS];
  u64 key = 0;
  if (is_miss) {
    const int id = threadIdx.x, index = atomicAdd(&miss_count, 1);
    const u64 tokens = demand.count[id] + (demand.is_worth_keeping[id] ? KEEP_BONUS : 0);
    key = keys[index] = u64(is_pinned) << 63 | tokens << 32 | u32(~demand.first_assignment[id]);
    counts[index] = demand.count[id];
  }
  __syncthreads();
  MissRank rank = {};
  for (int other = 0; is_miss && other < miss_count; ++other)
    if (keys[other] <= key) ++rank.experts, rank.assignments += counts[other];
  return rank;
}

// Gives the slot to the expert, and returns its address. When a step uses more experts than the cache holds, each could
// be evicted just before its next use. So an expert is kept only if it leads its victim by more than one step.
TG_INLINE u64 take_slot(int victim, int expert, i64 priority, Slot* slots, i64* priorities, ExpertLocation* locations) {
  const Slot slot = slots[victim];
  priorities[victim] = priority - priorities[victim] > MOE_LAYERS ? priority : EVICT_FIRST;
  if (slot.owner >= 0) locations[slot.owner].device = 0, locations[slot.owner].slot = -1;
  slots[victim].owner = expert;
  locations[expert].device = slot.address, locations[expert].slot = victim;
  return slot.address;
}

// `sorted` gets each expert's first entry and count as two ints, and then the assignments sorted by expert. `tiles` has
// room for the hits' tiles, and when CACHED for as many again for the fetched experts.
extern "C" __global__ void __launch_bounds__(THREADS)
    dispatch(const int* ids, i64 assignment_count, i64 first_expert, ExpertLocation* locations, CacheState* state,
             int* sorted, Tile* tiles, void* expert_outputs, Slot* slots, i64* priorities, i64 slot_count,
             List<Copy>* copies, List<CpuAssignment>* cpu_assignments, List<Copy>* prefetches, i64 prefetch_ns) {
  __shared__ Demand demand;
  __shared__ Lengths lengths;
  __shared__ int next_entry[EXPERTS], victims[THREADS];
  __shared__ u64 cpu_weights[EXPERTS];
  __shared__ bool is_on_cpu[EXPERTS];
  const int id = threadIdx.x, expert = first_expert + id;
  const bool is_expert = id < EXPERTS;
  if (is_expert) demand.count[id] = 0, demand.first_assignment[id] = 1 << 30, demand.is_worth_keeping[id] = false;
  if (id == 0) lengths = {};
  const StepRows rows = state->rows;
  // Without a cache, no kernel changes the locations, so they can be read early.
  ExpertLocation location = is_expert && !CACHED ? locations[expert] : ExpertLocation{};
  __syncthreads();
  pdl_wait();
  // The blocks of a GEMM that started now would only wait, and would keep the shared expert off every SM.
  if (!IS_FOR_GEMM) pdl_launch_dependents();
  if (blockIdx.x > 0) return clear_skipped(ids, assignment_count, expert_outputs);

  if (is_expert && CACHED) location = locations[expert];
  const bool may_prefetch = CACHED && is_expert && prefetch_ns && rows.has_prompt();
  const ExpertLocation next_layers = may_prefetch ? locations[expert + EXPERTS] : ExpertLocation{};
  const CacheState before = CACHED ? *state : CacheState{};
  count_demand(ids, assignment_count, rows, demand);
  const int count = is_expert ? demand.count[id] : 0;
  const int tile_capacity = min(int(assignment_count), int(assignment_count) / TILE_TOKENS + EXPERTS);
  const bool is_hit = count && location.device;
  int first = count ? atomicAdd(&lengths.sorted, count) : 0;
  if (is_hit) append_tiles(tiles, lengths.hit_tiles, location.device, first, count);
  if (is_expert) sorted[2 * id] = first, sorted[2 * id + 1] = count, is_on_cpu[id] = false;

  if (CACHED) {
    const i64 now = before.clock + 1;
    const bool is_cached = is_hit && location.slot >= 0, is_worth_keeping = count && demand.is_worth_keeping[id];
    i64 priority = EVICT_FIRST;
    if (is_worth_keeping) {
      priority = locations[expert].priority = priority_after_use(location.priority, now);
    } else if (is_cached) {
      priority = priorities[location.slot];
    }
    if (is_cached) priorities[location.slot] = now;  // This protects it while the victims are chosen.

    CpuSplit split = updated(before.split);
    const bool is_miss = count && !location.device;
    const MissRank rank = rank_misses(is_miss, location.mapped, demand, lengths.misses);
    const int later_misses = lengths.misses - rank.experts;
    const float work = cpu_work(split, rank.experts, rank.assignments);
    const bool is_quicker_on_cpu = cpu_keeps_up(split, work, later_misses) && rank.assignments <= CPU_CAPACITY;
    const bool is_for_cpu = is_miss && (!location.mapped || is_quicker_on_cpu), is_fetched = is_miss && !is_for_cpu;
    if (is_for_cpu) first = atomicAdd(&lengths.on_cpu, count), is_on_cpu[id] = true, cpu_weights[id] = location.host;

    const bool is_missing_next = next_layers.mapped && !next_layers.device;
    const int prefetch_index = is_missing_next ? atomicAdd(&lengths.next_layers_misses, 1) : THREADS;

    const int hits = __syncthreads_count(is_hit), fetches = __syncthreads_count(is_fetched);
    const int max_prefetches = min(lengths.next_layers_misses, THREADS - fetches);
    const int prefetch_count = prefetch_ns ? fetches_within(split, prefetch_ns, max_prefetches) : 0;
    const Candidates candidates = {slots, priorities, int(slot_count), rows.has_prompt(), int(first_expert + EXPERTS)};
    if (fetches + prefetch_count) find_victims(candidates, now, fetches + prefetch_count, victims);
    if (is_cached) priorities[location.slot] = priority;
    // If no slot is left, nothing is copied, and the matmul reads the expert over PCIe itself.
    const auto copy_into = [&](int victim, int owner, u64 mapped, i64 priority) {
      return Copy{mapped, victim < 0 ? mapped : take_slot(victim, owner, priority, slots, priorities, locations)};
    };
    if (is_fetched) {
      const Copy copy = (*copies)[later_misses] = copy_into(victims[later_misses], expert, location.mapped, priority);
      append_tiles(tiles + tile_capacity, lengths.fetched_tiles, copy.target, first, count);
    }
    if (prefetch_index < prefetch_count) {
      const int victim = victims[fetches + prefetch_index];
      (*prefetches)[prefetch_index] = copy_into(victim, expert + EXPERTS, next_layers.mapped, EVICT_FIRST);
    }
    if (id == 0) {
      const int on_cpu = lengths.misses - fetches;
      copies->count = fetches, cpu_assignments->count = lengths.on_cpu;
      if (prefetch_ns) prefetches->count = prefetch_count;
      split.cpu.bytes = cpu_work(split, on_cpu, lengths.on_cpu) * EXPERT_BYTES;
      state->split = split, state->clock = now, state->dispatch_nanoseconds = nanoseconds();
      if (!rows.has_prompt()) {
        state->hits = before.hits + hits, state->fetches = before.fetches + fetches;
        state->on_cpu = before.on_cpu + on_cpu;
      }
    }
  }

  if (is_expert) next_entry[id] = first;
  __syncthreads();
  pad_tiles(tiles, lengths.hit_tiles, tile_capacity);
  if (CACHED) pad_tiles(tiles + tile_capacity, lengths.fetched_tiles, tile_capacity);
  for_each_assignment(ids, assignment_count, rows, [&](int assignment, int chosen) {
    const int entry = atomicAdd(&next_entry[chosen], 1);
    if (CACHED && is_on_cpu[chosen]) {
      (*cpu_assignments)[entry] = {cpu_weights[chosen], assignment};
    } else {
      sorted[2 * EXPERTS + entry] = assignment;
    }
  });
  if (gridDim.x == 1) clear_skipped(ids, assignment_count, expert_outputs);
}
