// This file spreads a gated delta net over the thread pool. A task is one value head of one chain of segments.
#include <algorithm>
#include <stdexcept>

#include "library.h"

namespace tg {
namespace {

void check_state(const States& states, i64 number, i64 bytes) {
  if (number < 0 || number >= states.count) throw std::out_of_range("a segment names a state outside the table");
  const i64 offset = states.table[number * states.table_stride];
  if (offset < 0 || offset + bytes > states.pool_bytes) throw std::out_of_range("a state lies outside the pool");
}

}  // namespace

void Library::delta_net(const DeltaNet& net, Columns inputs, int rows, const Segment* segments, int entries,
                        const States& states, float* out) {
  const std::lock_guard lock(call_mutex_);
  const u64 head_floats = net.head_floats(), width = net.value_heads * net.value_dim;
  const i64 state_bytes = net.value_heads * head_floats * sizeof(float);
  int used = 0;
  chain_starts_.clear();
  for (; used < entries && segments[used].count > 0; ++used) {
    const Segment& segment = segments[used];
    if (segment.first_row < 0 || segment.first_row + segment.count > rows)
      throw std::out_of_range("a segment lies outside the rows");
    if (segment.source != PREVIOUS) {
      chain_starts_.push_back(used);
      if (segment.source != EMPTY) check_state(states, segment.source, state_bytes);
    } else if (used == 0 || segments[used - 1].first_row + segments[used - 1].count != segment.first_row) {
      throw std::invalid_argument("a segment does not follow the one that it continues");
    }
    if (segment.destination != NOWHERE) check_state(states, segment.destination, state_bytes);
  }
  chain_starts_.push_back(used);

  std::fill_n(out, rows * width, 0.0f);  // for the rows of padding
  reserve_for_each_thread((head_floats + net.head_channels()) * sizeof(float));
  const int chains = chain_starts_.size() - 1;
  // Each thread starts with consecutive tasks, so this order shares a long chain's heads among all of them.
  pool_.run(net.value_heads * chains, [&](int task, int thread) {
    const int head = task / chains, chain = task % chains;
    float* spare = thread_scratch_[thread].data<float>();
    const auto stored = [&](i64 number) {
      return reinterpret_cast<float*>(states.pool + states.table[number * states.table_stride]) + head * head_floats;
    };
    const i64 first_source = segments[chain_starts_[chain]].source;
    if (first_source == EMPTY) std::fill_n(spare, head_floats, 0.0f);
    const float* source = first_source == EMPTY ? spare : stored(first_source);
    for (int index = chain_starts_[chain]; index < chain_starts_[chain + 1]; ++index) {
      const Segment& segment = segments[index];
      float* state = segment.destination == NOWHERE ? spare : stored(segment.destination);
      kernels_.delta_rule(net,
                          {head, int(segment.count), inputs[segment.first_row], inputs.stride, source, state,
                           out + segment.first_row * width},
                          spare + head_floats);
      source = state;
    }
  });
}

}  // namespace tg
