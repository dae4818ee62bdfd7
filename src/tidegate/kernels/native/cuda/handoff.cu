// Hands pairs to the CPU through the mailbox, and takes their results back. `handed` holds each pair's expert's
// host address, or 0 if the GPU computes it. Each kernel is one block with at least a thread for each pair.
#include <ptx.cuh>

#include "mailbox.h"

using namespace tg;

extern "C" __global__ void post(const u64* handed, i64 pair_count, i64 layout, const Four<u32>* x, u32* ticket,
                                Mailbox* mailbox, Four<u32>* host_x) {
  const int pair = threadIdx.x;
  await_inputs();
  let_next_kernel_start();
  const u64 address = pair < pair_count ? handed[pair] : 0;
  const int count = __syncthreads_count(address != 0);
  if (count == 0) return;
  if (address) {
    int entry = 0;
    for (int other = 0; other < pair; ++other) entry += handed[other] != 0;
    mailbox->addresses[entry] = address;
    mailbox->tokens[entry] = pair / TOP_K;
  }
  if (pair == 0) mailbox->layout = layout, mailbox->pairs = count;
  for (int piece = threadIdx.x; piece < pair_count / TOP_K * HIDDEN / 8; piece += blockDim.x)
    store_16_bytes(host_x, piece, load_16_bytes(x, piece));
  __threadfence_system();
  __syncthreads();
  if (pair == 0) mailbox->posted = ++*ticket;
}

// A CPU that does not answer sets `stalled`, which the host reads after the step. Later waits then end at once.
extern "C" __global__ void collect(const u64* handed, i64 pair_count, const u32* ticket, Mailbox* mailbox,
                                   const Four<float>* answers, u64* parts, volatile u32* stalled) {
  await_inputs();
  let_next_kernel_start();
  if (__syncthreads_count(threadIdx.x < pair_count && handed[threadIdx.x]) == 0) return;
  if (threadIdx.x == 0) {
    const u32 expected = *ticket;
    const u64 start = nanoseconds();
    while (mailbox->answered != expected) {
      const u64 waited = nanoseconds() - start;
      if (waited > PATIENCE_NS || (waited > 1000000 && *stalled)) {
        *stalled = 1;
        break;
      }
    }
  }
  __syncthreads();
  for (int pair = 0; pair < pair_count; ++pair) {
    if (!handed[pair]) continue;
    for (int piece = threadIdx.x; piece < HIDDEN / 4; piece += blockDim.x) {
      const Four<float> v = load_uncached(answers + piece);
      parts[pair * (HIDDEN / 4) + piece] = bf16_pair(v.at[0], v.at[1]) | u64(bf16_pair(v.at[2], v.at[3])) << 32;
    }
    answers += HIDDEN / 4;
  }
}
