// These kernels let a running CUDA graph have the CPU compute some of its token-expert assignments. They post a job in
// the mailbox, a struct in pinned host memory that a CPU thread polls (see cpu/csrc/mailbox.h), and later collect the
// results.
//
// A wait for the CPU may be spread over several launches, each of at most TIMEOUT_NS. The FIRST launch asks, and the
// LAST takes the answer or gives up. Usually one launch is both.
#include <ptx.cuh>

#include "cpu/csrc/mailbox.h"
#include "moe_tables.cuh"

using namespace tg;

struct Tickets {
  u32 posted;  // This is the GPU's own copy of the mailbox's, which it would otherwise read over PCIe.
  int finished_blocks;
};

// One thread of a block calls this. If it times out, the host finds `failed` set, and discards the step.
TG_INLINE bool await_answer(Mailbox* mailbox, u32 ticket) {
  const u64 start = nanoseconds();
  while (mailbox->answered != ticket) {
    const u64 waited = nanoseconds() - start;
    if (waited > TIMEOUT_NS || (waited > 1000000 && mailbox->failed)) {
      if (LAST) mailbox->failed = 1;
      return false;
    }
  }
  return true;
}

// This runs before `dispatch` when experts are disk-backed. It has the CPU read the experts that VRAM lacks into host
// memory, and records their addresses. If the CPU does not answer, the addresses are 0, so that nothing reads them.
// It is one block, with a thread for each of the EXPERTS.
extern "C" __global__ void locate(const int* ids, i64 assignment_count, i64 first_expert, ExpertLocation* locations,
                                  const CacheState* state, Tickets* tickets, Mailbox* mailbox,
                                  const volatile u64* mapped) {
  __shared__ bool is_used[EXPERTS];
  const int id = threadIdx.x, expert = first_expert + id;
  if (id < EXPERTS) is_used[id] = false;
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
  const StepRows rows = state->rows;
  for (int assignment = threadIdx.x; assignment < assignment_count; assignment += blockDim.x)
    if (ids[assignment] >= 0 && assignment / TOP_K < rows.real) is_used[ids[assignment]] = true;
  __syncthreads();
  const bool is_missing = id < EXPERTS && is_used[id] && !locations[expert].device;
  if (__syncthreads_count(is_missing) == 0) return;
  if (FIRST) {
    if (id < EXPERTS) mailbox->tokens[id] = is_missing ? expert : -1;
    if (id == 0) mailbox->layout = rows.has_prompt() ? LOCATE_FOR_PROMPT : LOCATE, mailbox->count = EXPERTS;
    __threadfence_system();
    __syncthreads();
    if (id == 0) mailbox->posted = ++tickets->posted;
  }
  const bool is_answered = __syncthreads_count(id == 0 && await_answer(mailbox, tickets->posted));
  if (!LAST || !is_missing) return;
  const volatile u64* host = mailbox->addresses;
  locations[expert].host = is_answered ? host[id] : 0;
  locations[expert].mapped = is_answered ? mapped[id] : 0;
}

// Sends the CPU its assignments and their activations: all of x, or a row for each assignment if that is less. The last
// block to finish its part posts the job.
extern "C" __global__ void post(List<CpuAssignment>* assignments, i64 layout, const Four<u32>* x, i64 rows,
                                Tickets* tickets, Mailbox* mailbox, Four<u32>* host_x) {
  pdl_wait();
  // In a large step, matmuls that started now would fill the SMs before the fetch has its place there.
  if (gridDim.x == 1) pdl_launch_dependents();
  const int count = assignments->count, thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int threads = gridDim.x * blockDim.x;
  if (count == 0) return;
  const bool is_gathered = count < rows;
  const auto token_of = [&](int entry) { return int((*assignments)[entry].assignment) / TOP_K; };
  for (int entry = thread; entry < count; entry += threads) {
    mailbox->addresses[entry] = (*assignments)[entry].weights;
    mailbox->tokens[entry] = is_gathered ? entry : token_of(entry);
  }
  if (thread == 0) mailbox->layout = layout, mailbox->count = count;
  constexpr int CHUNKS = HIDDEN / 8;
#pragma unroll 4
  for (int chunk = thread; chunk < min(count, int(rows)) * CHUNKS; chunk += threads) {
    const int source = is_gathered ? token_of(chunk / CHUNKS) * CHUNKS + chunk % CHUNKS : chunk;
    store_16_bytes(host_x, chunk, load_16_bytes(x, source));
  }
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (gridDim.x > 1) {
    if (atomicAdd(&tickets->finished_blocks, 1) < gridDim.x - 1) return;
    tickets->finished_blocks = 0;
    __threadfence_system();
  }
  mailbox->posted = ++tickets->posted;
}

// Waits for the CPU, and writes its fp32 results to their rows of `expert_outputs` in BF16. A thread starts
// UNROLL reads at once, since each queues behind the experts that are crossing PCIe.
extern "C" __global__ void collect(List<CpuAssignment>* assignments, const Tickets* tickets, Mailbox* mailbox,
                                   const Four<float>* answers, u64* expert_outputs, CacheState* state) {
  constexpr int CHUNKS = HIDDEN / 4, UNROLL = 4;
  pdl_wait();
  pdl_launch_dependents();
  const int chunks = assignments->count * CHUNKS, threads = gridDim.x * blockDim.x;
  if (blockIdx.x * blockDim.x >= chunks) return;
  if (threadIdx.x == 0) await_answer(mailbox, tickets->posted);
  if (!LAST) return;
  __syncthreads();
  if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1) state->split.cpu.nanoseconds = mailbox->nanoseconds;
  for (int first = blockIdx.x * blockDim.x + threadIdx.x; first < chunks; first += UNROLL * threads) {
    Four<float> loaded[UNROLL];
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (first + i * threads < chunks) loaded[i] = load_uncached(answers + first + i * threads);
#pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const int chunk = first + i * threads;
      if (chunk >= chunks) break;
      const float(&values)[4] = loaded[i].at;
      expert_outputs[(*assignments)[chunk / CHUNKS].assignment * CHUNKS + chunk % CHUNKS] =
          bf16_pair(values[0], values[1]) | u64(bf16_pair(values[2], values[3])) << 32;
    }
  }
}
