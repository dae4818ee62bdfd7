// These parts of the emulator are the same for every kernel, and `runtime.cpp` is compiled once for them all.
#pragma once
#include <cstdint>

struct Index {
  unsigned x, y;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int MOST_THREADS = 1024;

void sync_block();
void sync_warp();
int warp_syncs();  // This counts the barriers that the calling thread's warp has passed.

// Returns every lane's value. Two buffers alternate, since a lane may be one exchange ahead of the others.
template <class T>
const T* exchange(const T& value) {
  static T values[2][MOST_THREADS];
  T* set = values[warp_syncs() % 2];
  set[threadIdx.x] = value;
  sync_warp();
  return set + threadIdx.x / 32 * 32;
}

// These are one lane's registers for an MMA, each with two BF16 values.
struct Fragments {
  uint32_t a[4], b[2];
};
void mma(float (&sums)[4], const Fragments& own);

// A copy of 16 bytes completes as late as it may, so that a missing wait shows.
void start_copy(void* shared, const void* global);
void commit_copies();
void wait_for_copies(unsigned still_open);

uint64_t nanoseconds();

}  // namespace emulator
