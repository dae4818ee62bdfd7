"""Checks the gated delta net's GPU kernels against their reference, and times them, at Qwen3.5-122B-A10B's sizes.

    python benchmarks/delta_net.py [--value-heads 32] [--set prefill.SCAN_STAGES=3 decode.WARPS=4]

A graph holds many layers, each with states of its own, so that no state is found in L2. Kernels that follow one another
there overlap more than they do in a model, so one row is also timed between the layer's projections.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from tidegate.kernels.cuda.device import CudaDevice
from tidegate.kernels.cuda.kernels import CudaKernels
from tidegate.kernels.delta_net import EMPTY, NOWHERE, PREVIOUS
from tidegate.kernels.layout import StateLayout
from tidegate.kernels.operands import Matrix
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.triton import delta_net_decode, delta_net_prefill

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.delta_nets import Case, errors_of, random_case

HIDDEN, LAYERS, REPLAYS = 3072, 24, 7
MAX_OUTPUT_ERROR, MAX_STATE_ERROR = 8e-3, 3e-3
MODULES = {"decode": delta_net_decode, "prefill": delta_net_prefill}


def decode_rows(count: int) -> list[tuple[int, int, int, int]]:
    return [(row, 1, row, row) for row in range(count)]


# Each step is its number of rows, and its segments.
STEPS = {
    "1 decode row": (1, decode_rows(1)),
    "1 row and 6 drafts": (8, [(0, 1, 0, 0), (1, 6, PREVIOUS, NOWHERE)]),
    "32 decode rows": (32, decode_rows(32)),
    "a prompt of 32": (32, [(0, 32, 0, 0)]),
    "64 decode rows": (64, decode_rows(64)),
    "a prompt of 64": (64, [(0, 64, 0, 0)]),
    "512 mixed rows": (512, [*decode_rows(3), (3, 40, EMPTY, 3), (43, 450, 4, 5), (493, 2, PREVIOUS, 4)]),
    "a prompt of 8,192": (8192, [(0, 8192, EMPTY, 0)]),
}


class Timer:
    def __init__(self, gpu: CudaDevice, layout: StateLayout) -> None:
        self.gpu, self.ops = gpu, CudaKernels(gpu)
        self.ops.workspace.move_to(gpu.empty(torch.uint8, layout.workspace_bytes(8192)).fill_(255))
        self.graphs: list[Callable[[], None]] = []  # kept, since their shared pool must not lose its last graph

    def microseconds(self, layer: Callable[[Case], object], cases: list[Case]) -> float:
        def work() -> None:
            for case in cases:
                with self.ops.workspace.scope():
                    layer(case)

        self.graphs.append(self.gpu.capture(work))
        events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        for event in events:
            self.graphs[-1]()
            event.record()
        self.gpu.synchronize()
        return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / len(cases)

    def delta_net(self, case: Case) -> None:
        self.ops.delta_net(*case.arguments)

    def by_kernel(self, cases: list[Case]) -> dict[str, float]:
        """Times each kernel alone, on what the others have left in the workspace."""
        run = self.gpu.run_triton

        def run_only(name: str, kernel: Any, *arguments: Any, **options: Any) -> None:
            if kernel.__name__ == f"delta_net_{name}":
                run(kernel, *arguments, **options)

        times = {}
        for name in ("metadata", "conv", "solve", "scan", "decode", "norm"):
            with patch.object(self.gpu, "run_triton", partial(run_only, name)):
                times[name] = self.microseconds(self.delta_net, cases)
        return times

    def between_projections(self, cases: list[Case]) -> tuple[float, float]:
        """Returns the time of a row's two Q8_0 projections, without the delta net and with it."""
        layout, x = cases[0].states.layout, self.gpu.zeros(torch.bfloat16, 1, HIDDEN)
        mixed = self.gpu.zeros(torch.bfloat16, 1, layout.output_width)
        first, last = (
            Matrix(self.gpu.zeros(torch.uint8, Format.Q8_PLANES.nbytes(*shape)), Format.Q8_PLANES, *shape)
            for shape in ((sum(layout.input_widths), HIDDEN), (HIDDEN, layout.output_width))
        )

        def layer(has_delta_net: bool, case: Case) -> None:
            inputs = self.ops.linear(x, [first])
            self.ops.linear(self.ops.delta_net(inputs, *case.arguments[1:]) if has_delta_net else mixed, [last])

        return self.microseconds(partial(layer, False), cases), self.microseconds(partial(layer, True), cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--value-heads", type=int, default=64, help="Qwen3.6-35B-A3B has 32")
    parser.add_argument("--set", nargs="+", default=[], metavar="MODULE.NAME=N", help="change a tuning constant")
    options = parser.parse_args()
    for setting in options.set:
        name, value = setting.split("=")
        module, constant = name.split(".")
        patch.object(MODULES[module], constant, int(value)).start()

    gpu, layout, is_right = CudaDevice(), StateLayout(16, options.value_heads, 128, 128), True
    timer = Timer(gpu, layout)
    print(f"{gpu.describe()}\n{'step':<20} {'output error':>12} {'state error':>12} {'us a layer':>11}")
    for name, (rows, segments) in STEPS.items():
        states = 1 + max(destination for *_, destination in segments)
        case = random_case(layout, rows, segments, is_tiled=True, states=states, device=gpu.torch_device)
        with timer.ops.workspace.scope():
            output_error, state_error = errors_of(timer.ops, case)
        is_right &= output_error < MAX_OUTPUT_ERROR and state_error < MAX_STATE_ERROR
        pools = [case.states.pool.clone() for _ in range(LAYERS if states < LAYERS else 4)]
        cases = [replace(case, states=replace(case.states, pool=pool)) for pool in pools]
        line = f"{name:<20} {output_error:12.4f} {state_error:12.4f} {timer.microseconds(timer.delta_net, cases):11.1f}"
        if rows == 1:
            alone, together = timer.between_projections(cases)
            line += f"   adds {together - alone:.1f} to its projections' {alone:.1f}"
        if rows > delta_net_decode.MAX_STEP_ROWS:
            line += "   " + ", ".join(f"{kernel} {time:.1f}" for kernel, time in timer.by_kernel(cases).items())
        print(line, flush=True)
    if not is_right:
        sys.exit("a kernel differs from its reference")


if __name__ == "__main__":
    main()
