// This file gathers the SIMD kernels into a table. It is compiled once for each instruction set, and TG_KERNELS names
// the table that it defines.
#include "kernels.h"

#include "delta_rule.h"
#include "flash_attention.h"
#include "matmul.h"

namespace tg {
namespace {

void silu_and_mul(float* gate, const float* up, int columns) {
  for (int column = 0; column < columns; column += LANES) {
    store_floats(gate + column, silu(load_floats(gate + column)) * load_floats(up + column));
  }
}

template <class... Formats>
constexpr FormatKernels FORMAT_KERNELS[] = {
    {Formats::ID, HAS_CODES<Formats>, multiply<Formats>, dequantize_row<Formats>}...};

template <class... Formats>
constexpr Kernels kernels_for(FormatList<Formats...>) {
  return {FORMAT_KERNELS<Formats...>, sizeof...(Formats), quantize, silu_and_mul, attend, delta_rule};
}

}  // namespace

const Kernels TG_KERNELS = kernels_for(AllFormats{});

}  // namespace tg
