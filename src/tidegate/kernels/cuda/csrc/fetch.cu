// This kernel copies experts from pinned host memory to VRAM over PCIe. It is a kernel and not a memcpy node because
// the addresses are known only on the GPU, while the graph runs. Given a `state`, it also reports the speed of PCIe.
#include <ptx.cuh>

#include "moe_tables.cuh"

using namespace tg;

extern "C" __global__ void fetch(List<Copy>* copies, i64 nbytes, CacheState* state) {
  constexpr int UNROLL = 4;
  pdl_wait();
  const int count = copies->count, chunks = nbytes / 16, threads = gridDim.x * blockDim.x;
  int copied = 0;
  for (int index = 0; index < count; ++index) {
    const Copy copy = (*copies)[index];
    if (copy.source == copy.target) continue;
    ++copied;
    const auto* source = reinterpret_cast<const void*>(copy.source);
    auto* target = reinterpret_cast<void*>(copy.target);
    for (int first = blockIdx.x * blockDim.x + threadIdx.x; first < chunks; first += UNROLL * threads) {
      Four<u32> loaded[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (first + i * threads < chunks) loaded[i] = load_16_bytes(source, first + i * threads);
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (first + i * threads < chunks) store_16_bytes(target, first + i * threads, loaded[i]);
    }
  }
  __syncthreads();
  if (!state || copied == 0 || threadIdx.x != 0) return;
  Meter& meter = state->split.pcie;
  meter.bytes = float(copied) * nbytes;
  // The time includes any wait behind a prefetch, so that the CPU makes up for it. The slowest block's time counts.
  atomicMax(&meter.nanoseconds, u32(min(nanoseconds() - state->dispatch_nanoseconds, u64(~0u))));
}
