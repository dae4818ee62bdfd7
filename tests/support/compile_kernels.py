"""Compiles every GPU kernel at Laguna S 2.1's shapes, with no GPU: `python tests/support/compile_kernels.py 86 90 120`.

It is a script because Triton cannot compile in a process in which it interprets.
"""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.delta_nets import random_case
from tests.support.emulator import EmulatedGpu
from tidegate.checkpoint.config import Rope
from tidegate.kernels.cpu.library import CpuLibrary
from tidegate.kernels.cuda.compiler import compile_cuda
from tidegate.kernels.cuda.dispatch import CacheTables, SlotTable, dispatch, fetch
from tidegate.kernels.cuda.handoff import Handoff
from tidegate.kernels.cuda.kernels import CudaKernels
from tidegate.kernels.cuda.matmul import GEMV_TILE, MAX_GRID_TILES, SMALL_GEMM_TILE, ResidentChoices, Tiles, gemm_tile
from tidegate.kernels.layout import FfnLayout, KvLayout, KvType, StateLayout
from tidegate.kernels.operands import BatchRows, Ffn, HeadNorms, KvLayer, Matrix, ResidualUpdate, Router
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.torch_gpu import FP_FUSION
from tidegate.models.rope import Rotary

SHARED_KIB = {86: 99, 89: 99, 90: 227, 100: 227, 120: 99, 121: 99}  # that one block may have
HIDDEN, WIDTH, EXPERTS, TOP_K = 3072, 1024, 256, 10


def static_shared_bytes(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return max(map(int, re.findall(r"SHARED:(\d+)", usage)))


class CompilingGpu(EmulatedGpu):
    """Compiles what it is asked to launch."""

    multiprocessors = 132

    def __init__(self, architecture):
        super().__init__()
        self.architecture, self.compiled = architecture, set()
        target = GPUTarget("cuda", architecture, 32)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: target,
                get_current_device=lambda: architecture,
                get_current_stream=lambda device: 0,
            )
        )

    def run_triton(self, kernel, grid, *arguments, **options):
        uses_pdl = self.uses_pdl
        compiled = kernel.warmup(*arguments, grid=grid, **options | FP_FUSION, PDL=uses_pdl, launch_pdl=uses_pdl)
        self.record(kernel.__name__, compiled.asm["cubin"], compiled.metadata.shared, options)

    def run_cuda(self, name, constants, grid, threads, *arguments, shared=0):
        binary = compile_cuda(name.partition(":")[0], constants, self.target)
        self.record(name, binary, shared + static_shared_bytes(binary), constants)

    def record(self, name, binary, shared, options):
        assert binary.startswith(b"\x7fELF")
        assert shared + 1024 <= 1024 * SHARED_KIB[self.architecture], f"{name} {options} needs {shared} bytes"
        self.compiled.add(name)


def launch_attention(ops, kv_type, heads, window, head_dim=128):
    index, vector = torch.zeros(40, dtype=torch.int64), torch.ones(head_dim)
    rows = BatchRows(index, index, 1, torch.zeros(1, 2, dtype=torch.int64), index[:1])
    kv = KvLayer(torch.empty(16, dtype=torch.uint8), index[None], 0, KvLayout(8, head_dim, kv_type), window)
    widths = [heads * head_dim, 8 * head_dim, 8 * head_dim, heads]
    q, k, v, gate = ops.activations(40, 16384)[:, : sum(widths)].split(widths, dim=1)
    rotation = Rotary(Rope(64, 5e5), head_dim, index.device).at(index)
    ops.attend(ops.rope_and_cache(q, k, v, HeadNorms(vector, vector, 1e-6), rotation, rows, kv), gate, 1.0, rows, kv)
    if kv_type is KvType.BF16:  # The others have no fused kernel.
        one_row, norms = BatchRows(index[:1], index[:1], 1, None), HeadNorms(vector, vector, 1e-6)
        ops.rope_and_attend((q[:1], k[:1], v[:1]), gate[:1], norms, rotation, 1.0, one_row, kv)


def launch_hybrid_layer(ops):
    """This has the shapes of Qwen3.5-122B-A10B."""
    for rows in (1, 64):
        ops.delta_net(*random_case(StateLayout(16, 64, 128, 128), rows, [], is_tiled=True, states=1).arguments)
    ops.gate_rows(ops.activations(1, HIDDEN), ops.activations(1, HIDDEN), torch.empty(HIDDEN))


def launch_experts(ops, *formats, tiles=None):
    layout, any_tensor = FfnLayout(HIDDEN, WIDTH, *formats), torch.empty(1)
    for tokens in tiles or (GEMV_TILE, gemm_tile(ops.gpu, *formats)):
        buffers = ops.routed_buffers(ops.activations(1, HIDDEN), layout, TOP_K, tokens)
        ops.routed_ffn(layout, Tiles(any_tensor, any_tensor, tokens), buffers)


def launch_everything(gpu):
    ops, any_tensor = CudaKernels(gpu), torch.empty(1)
    ops.workspace.move_to(torch.empty(2**28, dtype=torch.uint8))
    for kv_type in (KvType.BF16, KvType.FP8, KvType.INT8):
        launch_attention(ops, kv_type, 48, None)
        launch_attention(ops, kv_type, 72, 512)
    for kv_type in (KvType.BF16, KvType.FP8):  # INT8 takes the same shared memory as FP8.
        launch_attention(ops, kv_type, 32, None, head_dim=256)
    launch_hybrid_layer(ops)
    launch_experts(ops, *[Format.Q4_K] * 3)
    if gpu.uses_wgmma:
        launch_experts(ops, Format.Q4_K, Format.Q4_K, Format.Q6_K, tiles=[SMALL_GEMM_TILE])
    formats = [*Format] * 2
    for first in range(0, len(Format), 3):  # three to a network, since each kernel takes seconds
        launch_experts(ops, *formats[first : first + 3])
    many_tiles = Tiles(torch.empty(2 * MAX_GRID_TILES, 2), any_tensor, GEMV_TILE)
    layout = FfnLayout(HIDDEN, WIDTH, *[Format.Q4_K] * 3)
    ops.routed_ffn(layout, many_tiles, ops.routed_buffers(ops.activations(1, HIDDEN), layout, TOP_K, GEMV_TILE))
    choices = ResidentChoices(any_tensor, 0, layout.nbytes)
    ops.routed_ffn(layout, choices, ops.routed_buffers(ops.activations(1, HIDDEN), layout, TOP_K, GEMV_TILE))
    for format in (Format.Q8_0, Format.Q8_PLANES):  # The first stages the most bytes, and the second has most warps.
        ops.linear(ops.activations(32, 12288), [Matrix(any_tensor, format, HIDDEN, 12288)])
    dense_layout = FfnLayout(HIDDEN, WIDTH, *[Format.Q8_PLANES] * 3)
    for rows in (1, 16, 32, 80):
        x = ops.activations(rows, HIDDEN)
        ops.linear(x, [Matrix(any_tensor, Format.Q8_PLANES, 11336, HIDDEN)])
        dense = ops.ffn(x, Ffn(any_tensor, dense_layout))
        ids, topk_weights = ops.route(x, Router(torch.empty(EXPERTS, HIDDEN), any_tensor, TOP_K, False, None, 2.5))
        ops.add_norm(
            x.float(), ResidualUpdate(1.0, dense, x[:, None].expand(-1, TOP_K, -1), topk_weights), any_tensor, 1e-6, x
        )
    ops.route(x, Router(torch.empty(EXPERTS, HIDDEN), any_tensor, TOP_K, True, None, 1.0))
    slots = {0: SlotTable(any_tensor, any_tensor, dense_layout.nbytes)}
    tables = CacheTables(torch.empty(1, EXPERTS, 5), any_tensor, slots)
    handoff = Handoff(gpu, CpuLibrary(1), tables, [dense_layout], TOP_K)
    dispatch(ops, ids, GEMV_TILE, tables, 0, x)
    misses = dispatch(ops, ids, GEMV_TILE, tables, 0, x, handoff.capacity).misses
    fetch(ops, misses.copies, tables, 0)
    handoff.post(misses.cpu_assignments, dense_layout, x)
    handoff.collect(misses.cpu_assignments, x)


if __name__ == "__main__":
    for architecture in map(int, sys.argv[1:]):
        gpu = CompilingGpu(architecture)
        launch_everything(gpu)
        print(*sorted(gpu.compiled))
