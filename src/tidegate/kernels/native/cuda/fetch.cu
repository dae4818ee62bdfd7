// Pulls experts across the link. `copies` is their number, then a source and a target for each.
#include <ptx.cuh>

using namespace tg;

extern "C" __global__ void fetch(const u64* copies, i64 nbytes) {
  constexpr int IN_FLIGHT = 4;
  await_inputs();
  const int pieces = nbytes / 16, threads = gridDim.x * blockDim.x;
  for (int copy = 0; copy < int(copies[0]); ++copy) {
    const auto* source = reinterpret_cast<const void*>(copies[1 + 2 * copy]);
    auto* target = reinterpret_cast<void*>(copies[2 + 2 * copy]);
    if (source == target) continue;
    for (int first = blockIdx.x * blockDim.x + threadIdx.x; first < pieces; first += IN_FLIGHT * threads) {
      Four<u32> held[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * threads < pieces) held[i] = load_16_bytes(source, first + i * threads);
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * threads < pieces) store_16_bytes(target, first + i * threads, held[i]);
    }
  }
}
