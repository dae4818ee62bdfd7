// This kernel fuses QK-norm, RoPE and the write to a BF16 KV cache with attention, for a step of up to MAX_ROWS. Such a
// step waits for latencies, not for bytes. So the keys and values of earlier steps are loaded before `pdl_wait`, and
// those of this step are never read back from their page.
//
// A thread block takes one KV head of one row, whose GROUP query heads are the rows of each MMA. Split 0 attends to
// this step's keys, and the other splits share the pages. `merge_splits` in triton/attention.py then combines them.
#include "warp.cuh"

using namespace tg;

constexpr int GROUP = HEADS / KV_HEADS, UNSEEN = 1 << 30;  // UNSEEN is in every row's future.
constexpr int KEY_TILES = PAGE / 16;  // A warp takes 16 keys of each page, and one of PARTS of the values' dimensions.
constexpr int WARPS = KEY_TILES * PARTS, PART_DIMS = D / PARTS, LANE_DIMS = D / 32;
constexpr float MASKED_SCORE = -1e30f;  // With -inf, a warp that sees no key would compute -inf - -inf.
static_assert(GROUP <= 16 && MAX_ROWS % 16 == 0 && MAX_ROWS <= 32 && PART_DIMS % 64 == 0);

struct alignas(2 * LANE_DIMS) LaneValues {
  u32 pairs[LANE_DIMS / 2];
};

// A warp applies the norm and RoPE to one head, of which each lane has LANE_DIMS dimensions.
struct Rope {
  int partners[LANE_DIMS];
  float weights[LANE_DIMS], partner_weights[LANE_DIMS];

  TG_INLINE static int dim(int i) { return threadIdx.x % 32 * LANE_DIMS + i; }

  TG_INLINE Rope(const int* partner_dims, const float* norm) {
#pragma unroll
    for (int i = 0; i < LANE_DIMS; ++i) {
      partners[i] = partner_dims[dim(i)];
      weights[i] = HAS_NORM ? norm[dim(i)] : 1.0f, partner_weights[i] = HAS_NORM ? norm[partners[i]] : 1.0f;
    }
  }

  TG_INLINE Rope at(const float* cosines, const float* sines, int row) const {
    Rope rope = *this;
#pragma unroll
    for (int i = 0; i < LANE_DIMS; ++i)
      rope.weights[i] *= cosines[row * D + dim(i)], rope.partner_weights[i] *= sines[row * D + dim(i)];
    return rope;
  }

  struct Inputs {
    LaneValues own;
    u16 partners[LANE_DIMS];
  };

  TG_INLINE Inputs load(const u16* head) const {
    Inputs inputs = {reinterpret_cast<const LaneValues*>(head)[threadIdx.x % 32]};
#pragma unroll
    for (int i = 0; i < LANE_DIMS; ++i) inputs.partners[i] = head[partners[i]];
    return inputs;
  }

  TG_INLINE LaneValues apply(const Inputs& inputs) const {
    float rotated[LANE_DIMS], squares = 0.0f;
#pragma unroll
    for (int i = 0; i < LANE_DIMS; ++i) {
      const float x = float_from_bf16(inputs.own.pairs[i / 2] >> 16 * (i % 2));
      rotated[i] = x * weights[i] + float_from_bf16(inputs.partners[i]) * partner_weights[i], squares += x * x;
    }
    const float factor = HAS_NORM ? rsqrtf(warp_sum(squares) / D + EPS) : 1.0f;
    LaneValues result;
#pragma unroll
    for (int i = 0; i < LANE_DIMS; i += 2)
      result.pairs[i / 2] = bf16_pair(factor * rotated[i], factor * rotated[i + 1]);
    return result;
  }
};

// These are 16 keys and their values, as the b operands of `mma`. A dot product may add its dimensions in any order, so
// each lane loads whole chunks of 8. The lane scores the keys `key(0)` to `key(3)`, and holds the values of those.
struct KeyTile {
  Four<u32> keys[2][D / 32], values[4][PART_DIMS / 64];
  bool is_visible[4];

  TG_INLINE static int key(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  // Rows that are not visible may never have been written.
  template <class IsVisible>
  TG_INLINE void load(const u16* key_rows, const u16* value_rows, IsVisible sees) {
    const int quad = threadIdx.x % 32 / 4, part = threadIdx.x / 32 / KEY_TILES;
#pragma unroll
    for (int i = 0; i < 2 * D / 32; ++i)
      keys[i % 2][i / 2] = load_16_bytes(key_rows + (i % 2 * 8 + quad) * D, i / 2 * 4 + threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      is_visible[i] = sees(key(i));
#pragma unroll
      for (int chunk = 0; chunk < PART_DIMS / 64; ++chunk) {
        const u16* row = value_rows + key(i) * D + part * PART_DIMS;
        values[i][chunk] = is_visible[i] ? load_16_bytes(row, 8 * chunk + quad) : Four<u32>{};
      }
    }
  }

  // Returns one of the lane's dimensions of two consecutive keys' values.
  TG_INLINE u32 value_pair(int first, int dim) const {
    const auto word = [&](int i) { return values[i][dim / 8].at[dim % 8 / 2]; };
    return __byte_perm(word(first), word(first + 1), dim % 2 ? 0x7632 : 0x5410);
  }
};

// The padding keeps the rows in different banks.
struct Shared {
  alignas(16) u16 queries[16][D + 32];
  union {
    struct {
      u16 new_keys[MAX_ROWS][D], new_values[MAX_ROWS][D];
    };
    alignas(16) float outputs[KEY_TILES][GROUP][D + 4];
  };
  float maxima[KEY_TILES][GROUP], sums[KEY_TILES][GROUP];
  int new_positions[MAX_ROWS];  // A row of another sequence has UNSEEN.
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

// This is a warp's online softmax, in base 2. A lane has the query heads `lane / 4` and 8 more.
struct Softmax {
  float maxima[2] = {MASKED_SCORE, MASKED_SCORE}, sums[2] = {}, outputs[PART_DIMS / 8][4] = {};

  TG_INLINE void add(const KeyTile& tile, const Shared& shared) {
    const int quad = threadIdx.x % 32 / 4;
    float scores[2][4] = {}, weights[2][4];
#pragma unroll
    for (int i = 0; i < D / 32; ++i) {
      const Four<u32> top = load_16_bytes(shared.queries[quad], 4 * i + threadIdx.x % 4);
      const Four<u32> bottom = load_16_bytes(shared.queries[quad + 8], 4 * i + threadIdx.x % 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int n = j % 2, k = j / 2 * 2;
        const u32(&keys)[4] = tile.keys[n][i].at;
        mma(scores[n], top.at[k], bottom.at[k], top.at[k + 1], bottom.at[k + 1], keys[k], keys[k + 1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float (&own)[4] = weights[half];
      float peak = maxima[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        own[i] = tile.is_visible[i] ? SCALE * scores[i / 2][2 * half + i % 2] : 2 * MASKED_SCORE;
        peak = fmaxf(peak, own[i]);
      }
      peak = warp_max<4>(peak);
      const float rescale = exp2f(maxima[half] - peak);
      maxima[half] = peak, sums[half] *= rescale;
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i] = exp2f(own[i] - peak), sums[half] += own[i];
#pragma unroll
      for (int dim = 0; dim < PART_DIMS / 8; ++dim)
        outputs[dim][2 * half] *= rescale, outputs[dim][2 * half + 1] *= rescale;
    }
    const auto pair = [&](int half, int first) { return bf16_pair(weights[half][first], weights[half][first + 1]); };
#pragma unroll
    for (int dim = 0; dim < PART_DIMS / 8; ++dim)
      mma(outputs[dim], pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2), tile.value_pair(0, dim),
          tile.value_pair(2, dim));
  }

  TG_INLINE void share(Shared& shared) const {
    const int key_tile = threadIdx.x / 32 % KEY_TILES, part = threadIdx.x / 32 / KEY_TILES;
#pragma unroll
    for (int half = 0; half < (GROUP + 7) / 8; ++half) {
      const int head = threadIdx.x % 32 / 4 + 8 * half;
      const float sum = warp_sum<4>(sums[half]);
      if (head >= GROUP) continue;
      if (part == 0) shared.maxima[key_tile][head] = maxima[half], shared.sums[key_tile][head] = sum;
      float* row = shared.outputs[key_tile][head] + part * PART_DIMS + threadIdx.x % 4 * 16;
#pragma unroll
      for (int i = 0; i < PART_DIMS / 4; i += 4) {
        const int dim = i / 2 / 8 * 8 + i % 8, column = i / 8 % 2;
        const auto bits = [&](int later) { return __float_as_uint(outputs[dim + later][2 * half + column]); };
        store_16_bytes(row + dim / 8 * 64 + 8 * column + dim % 8, 0, {{bits(0), bits(1), bits(2), bits(3)}});
      }
    }
  }
};

// Combines the warps' results into the split's outputs and log-sum-exps. One head's entries lie `splits` after the
// last.
TG_INLINE void store_split(const Shared& shared, int splits, float* partial, float* lse) {
#pragma unroll
  for (int first = 0; first < GROUP * D / 4; first += 32 * WARPS) {
    const int head = (first + threadIdx.x) / (D / 4), chunk = (first + threadIdx.x) % (D / 4);
    if (head >= GROUP) break;
    float peak = MASKED_SCORE, sum = 1e-30f, total[4] = {};
#pragma unroll
    for (int tile = 0; tile < KEY_TILES; ++tile) peak = fmaxf(peak, shared.maxima[tile][head]);
#pragma unroll
    for (int tile = 0; tile < KEY_TILES; ++tile) {
      const float weight = exp2f(shared.maxima[tile][head] - peak);
      const Four<u32> outputs = load_16_bytes(shared.outputs[tile][head], chunk);
      sum += weight * shared.sums[tile][head];
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += weight * float_from_bits(outputs.at[i]);
    }
    const auto bits = [&](int i) { return __float_as_uint(quotient(total[i], sum)); };
    store_16_bytes(partial + head * splits * D, chunk, {{bits(0), bits(1), bits(2), bits(3)}});
    if (chunk == 0) lse[head * splits] = peak + __log2f(sum);
  }
}

// q, k and v are columns of one matrix, whose rows are STRIDE apart. SCALE includes the change to base 2.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    decode_attention(const u16* q, const u16* k, const u16* v, const float* q_norm, const float* k_norm,
                     const float* cosines, const float* sines, const int* partners, const i64* positions,
                     const i64* sequences, u8* pool, const i64* table, i64 table_stride, i64 layer_offset,
                     float* partial, float* lse) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared_memory());
  const int kv_head = blockIdx.x % KV_HEADS, split = blockIdx.x / KV_HEADS, splits = gridDim.x / KV_HEADS;
  const int row = blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_key = warp % KEY_TILES * 16;
  pdl_launch_dependents();

  const int position = positions[row], window_start = WINDOW ? max(position - WINDOW + 1, 0) : 0;
  const bool is_new = lane < gridDim.y && sequences[lane] == sequences[row];
  const int new_position = is_new ? int(positions[lane]) : UNSEEN;
  const int cached = __reduce_min_sync(FULL_MASK, new_position);
  if (threadIdx.x < MAX_ROWS) shared.new_positions[lane] = new_position;
  // Returns this head's keys on a page. Its values follow those of all the heads.
  constexpr int TO_VALUES = KV_HEADS * PAGE * D;
  const auto keys_on = [&, pages = table + sequences[row] * table_stride](int page) {
    const i64 start = pages[page] & TRANSIENT ? pages[page] - TRANSIENT : pages[page] + layer_offset;
    return reinterpret_cast<u16*>(pool + start) + kv_head * PAGE * D;
  };
  KeyTile tile;
  const auto load_page = [&](int page) {
    const u16* keys = keys_on(page) + first_key * D;
    const int first = page * PAGE + first_key;
    tile.load(keys, keys + TO_VALUES, [&](int key) { return first + key >= window_start && first + key < cached; });
  };
  // The splits take the pages in turn.
  int page = split ? window_start / PAGE + split - 1 : UNSEEN;
  const int end_page = (cached + PAGE - 1) / PAGE;
  if (page < end_page) load_page(page);
  const Rope query_rope = Rope(partners, q_norm).at(cosines, sines, row), key_rope(partners, k_norm);
  u16* own_key = split ? nullptr : keys_on(position / PAGE) + position % PAGE * D;
  __syncthreads();
  pdl_wait();

  const auto store = [&](u16* head, LaneValues values) { reinterpret_cast<LaneValues*>(head)[lane] = values; };
  Rope::Inputs queries[(GROUP + WARPS - 1) / WARPS];
#pragma unroll
  for (int i = 0; i * WARPS < GROUP; ++i)
    queries[i] = query_rope.load(q + row * STRIDE + (kv_head * GROUP + min(i * WARPS + warp, GROUP - 1)) * D);
  for (int other = WARPS - 1 - warp; split == 0 && other < gridDim.y; other += WARPS) {
    if (shared.new_positions[other] > position) continue;
    const LaneValues value = reinterpret_cast<const LaneValues*>(v + other * STRIDE + kv_head * D)[lane];
    const LaneValues key = key_rope.at(cosines, sines, other).apply(key_rope.load(k + other * STRIDE + kv_head * D));
    store(shared.new_keys[other], key), store(shared.new_values[other], value);
    if (other == row) store(own_key, key), store(own_key + TO_VALUES, value);
  }
#pragma unroll
  for (int i = 0; i * WARPS < GROUP; ++i) store(shared.queries[i * WARPS + warp], query_rope.apply(queries[i]));
  __syncthreads();

  bool has_tile = page < end_page;
  if (split == 0 && first_key < gridDim.y) {
    has_tile = true;
    tile.load(shared.new_keys[first_key], shared.new_values[first_key], [&](int key) {
      return shared.new_positions[first_key + key] >= window_start && shared.new_positions[first_key + key] <= position;
    });
  }
  Softmax softmax;
  while (has_tile) {
    softmax.add(tile, shared);
    page += splits - 1, has_tile = page < end_page;
    if (has_tile) load_page(page);
  }
  if (split == 0) __syncthreads();  // The outputs overwrite this step's keys and values.
  softmax.share(shared);
  __syncthreads();
  const int entry = (row * HEADS + kv_head * GROUP) * splits + split;
  store_split(shared, splits, partial + entry * D, lse + entry);
}
