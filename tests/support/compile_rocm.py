"""Compiles the AMD kernels at real models' shapes, with no GPU: `python -m tests.support.compile_rocm gfx942`.

It is a script because Triton cannot compile in a process in which it interprets.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.compile_kernels import EXPERTS, HIDDEN, TOP_K, WIDTH, launch_attention, launch_hybrid_layer
from tests.support.emulator import EmulatedGpu
from tidegate.kernels.layout import FfnLayout, KvType
from tidegate.kernels.operands import Ffn, Matrix, ResidualUpdate, Router
from tidegate.kernels.quant.formats import FP8_SCALES, Format
from tidegate.kernels.rocm.kernels import RocmKernels
from tidegate.kernels.torch_gpu import TRITON_OPTIONS

# Each with the KiB of LDS that a program may have.
TARGETS = {
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
    "gfx950": (GPUTarget("hip", "gfx950", 64), 160),
}


class CompilingGpu(EmulatedGpu):
    multiprocessors = 304

    def __init__(self, name):
        super().__init__()
        (self.triton_target, self.shared_kib), self.compiled = TARGETS[name], set()
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: self.triton_target,
                get_current_device=lambda: name,
                get_current_stream=lambda device: 0,
            )
        )

    def run_triton(self, kernel, grid, *arguments, **options):
        compiled = kernel.warmup(*arguments, grid=grid, **options | TRITON_OPTIONS)
        assert compiled.asm["hsaco"].startswith(b"\x7fELF")
        assert compiled.metadata.shared <= 1024 * self.shared_kib, (kernel.__name__, options, compiled.metadata.shared)
        assert compiled.metadata.num_warps * self.triton_target.warp_size <= 1024
        self.compiled.add(kernel.__name__)


def launch_everything(gpu):
    ops, index = RocmKernels(gpu), torch.zeros(EXPERTS, dtype=torch.int64)
    dense_layout = torch.empty(
        2**31, dtype=torch.uint8
    )  # never touched. AMD's compiler tells buffers apart at this size
    ops.workspace.move_to(torch.empty(2**28, dtype=torch.uint8))
    launch_attention(ops, KvType.BF16, 48, None)
    launch_attention(ops, KvType.FP8, 72, 512)
    launch_attention(ops, KvType.BF16, 32, None, head_dim=256)
    launch_hybrid_layer(ops)
    router = Router(torch.empty(EXPERTS, HIDDEN), torch.empty(EXPERTS), TOP_K, False, None, 2.5)
    table = Matrix(dense_layout, Format.BF16, 100352, HIDDEN)
    for rows in (8, 40):
        x = ops.activations(rows, HIDDEN)
        residual = ops.embed(index[:rows], table)
        ops.linear(x, [Matrix(dense_layout, Format.BF16, 11336, HIDDEN)])
        dense = ops.ffn(x, Ffn(dense_layout, FfnLayout(HIDDEN, WIDTH, *[Format.BF16] * 3)))
        ids, topk_weights = ops.route(x, router)
        for formats in list(FP8_SCALES), [Format.INT4_G32, Format.INT4_G128, Format.INT8_G128]:
            expert_outputs = ops.routed_ffn(x, FfnLayout(HIDDEN, WIDTH, *formats), index, ids)
        ops.add_norm(residual, ResidualUpdate(1.0, dense, expert_outputs, topk_weights), router.bias, 1e-6, x)
    ops.logits(x[:1], table, torch.empty(1, table.rows))


if __name__ == "__main__":
    gpu = CompilingGpu(sys.argv[1])
    launch_everything(gpu)
    print(*sorted(gpu.compiled))
