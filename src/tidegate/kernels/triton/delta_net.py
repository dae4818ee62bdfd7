"""Launches the gated delta net's kernels. Which rows each of them takes is decided on the GPU, from the segments."""

import torch
from torch import Tensor

from tidegate.kernels.delta_net import DeltaNetWeights, StateLayer
from tidegate.kernels.layout import DELTA_CHUNK_ROWS
from tidegate.kernels.torch_gpu import TorchGpu
from tidegate.kernels.triton import delta_net_decode as decode
from tidegate.kernels.triton import delta_net_prefill as prefill
from tidegate.kernels.workspace import Workspace


def run_delta_net(
    gpu: TorchGpu, workspace: Workspace, inputs: Tensor, weights: DeltaNetWeights, segments: Tensor, states: StateLayer
) -> Tensor:
    """Does what `Kernels.delta_net` does. `StateLayout.workspace_bytes` counts what it takes from the workspace."""
    assert segments.is_contiguous()
    rows, layout = len(inputs), states.layout
    heads, run = layout.value_heads, gpu.run_triton
    out = workspace.take(torch.bfloat16, rows, layout.output_width)
    chains, pool = (segments, len(segments)), (states.pool, states.table, states.table.stride(0))
    shape = {"KEY_HEADS": layout.key_heads, "HEADS": heads, "DK": layout.key_dim, "DV": layout.value_dim}
    tiled, stride = {"TILED": weights.is_tiled}, {"STRIDE": inputs.stride(0)}

    def run_decode(programs: int, max_rows: int, is_alone: bool) -> None:
        run(
            decode.delta_net_decode, (heads, programs), inputs, weights.conv, weights.decay, weights.dt_bias,
            weights.norm, weights.eps, out, *chains, *pool, **stride, **shape, **tiled,
            MAX_ROWS=max_rows, IS_ALONE=is_alone, num_warps=decode.WARPS, num_stages=1,
        )  # fmt: skip

    if rows <= decode.MAX_STEP_ROWS:
        run_decode(rows, decode.MAX_STEP_ROWS, is_alone=True)
        return out

    columns = min(prefill.WGMMA_SCAN_COLUMNS if gpu.uses_wgmma else prefill.SCAN_COLUMNS, layout.value_dim)
    tiles, scans = -(-rows // DELTA_CHUNK_ROWS), heads * layout.value_dim // columns
    metadata = workspace.take(torch.int32, tiles * DELTA_CHUNK_ROWS, prefill.METADATA_FIELDS.value)
    qkv = workspace.take(torch.float16, tiles * DELTA_CHUNK_ROWS, layout.conv_channels)
    matrices = workspace.take(torch.float16, 2, tiles, heads, DELTA_CHUNK_ROWS, DELTA_CHUNK_ROWS).unbind()
    factors = workspace.take(torch.float32, tiles, heads, DELTA_CHUNK_ROWS, prefill.FACTORS.value)
    run(prefill.delta_net_metadata, (tiles,), *chains, metadata, MAX_DECODED_ROWS=decode.MAX_CHAIN_ROWS, num_warps=1)
    run(
        prefill.delta_net_conv, (2 * layout.key_heads + heads, len(qkv) // prefill.CONV_ROWS), inputs, weights.conv,
        metadata, qkv, *pool, **stride, **shape, **tiled, BLOCK=prefill.CONV_ROWS, num_warps=prefill.CONV_WARPS,
    )  # fmt: skip
    run(
        prefill.delta_net_solve, (heads, tiles), inputs, weights.decay, weights.dt_bias, metadata, qkv, *matrices,
        factors, **stride, **shape, **tiled, num_warps=prefill.SOLVE_WARPS,
    )  # fmt: skip
    run(
        prefill.delta_net_scan, (scans, max(gpu.multiprocessors // scans, 1)), qkv, *matrices, factors, *chains,
        *pool, **shape, **tiled, MAX_DECODED_ROWS=decode.MAX_CHAIN_ROWS, BLOCK=columns,
        num_warps=prefill.SCAN_WARPS, num_stages=prefill.SCAN_STAGES,
    )  # fmt: skip
    # This overwrites the convolution's past inputs, so it must follow the kernel that reads them.
    run_decode(max(decode.PROGRAMS_PER_SM * gpu.multiprocessors // heads, 1), decode.MAX_CHAIN_ROWS, is_alone=False)
    run(
        prefill.delta_net_norm, (heads, -(-rows // prefill.NORM_ROWS)), inputs, weights.norm, weights.eps, metadata,
        qkv, out, rows, **stride, **shape, BLOCK=prefill.NORM_ROWS, num_warps=prefill.NORM_WARPS,
    )  # fmt: skip
    return out
