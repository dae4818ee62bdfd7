#pragma once
#include "formats/base.h"

namespace tg {

// A pair is a token and one of its experts, numbered token * top_k + rank. A tile is a few pairs of one expert:
// `count` entries of a list of pairs, from `first` on.
struct alignas(16) Tile {
  u64 weights;
  int first, count;
};

// Where an expert is.
struct Place {
  u64 device;  // 0 when absent
  u64 mapped, host;
  i64 slot;  // negative when absent or fixed
};

}  // namespace tg
