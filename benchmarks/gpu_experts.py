"""Measures how fast the GPU computes a layer's routed experts in each format, relative to Q4_K.

    python benchmarks/gpu_experts.py [--formats Q6_K NVFP4] [--splits | --prompt 8192]

A layer is the two launches of a step, gate and up and then down. A graph holds several, each with experts of its own.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from tidegate.kernels.cuda import matmul
from tidegate.kernels.cuda.compiler import compile_cuda, sources_digest
from tidegate.kernels.cuda.device import CudaDevice
from tidegate.kernels.layout import FfnLayout
from tidegate.kernels.operands import Ffn
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.reference import Kernels

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.weights import random_ffn

HIDDEN, WIDTH, EXPERTS, TOP_K = 3072, 1024, 256, 10  # Laguna S
DECODE_LAYERS, REPLAYS = 24, 15  # even at 2 bits, 580 MB pass through L2 between two uses of an expert
CHECKED_TOKENS, TOLERANCE = 4, 1.2e-2
# Each format's target is a fraction of Q4_K's bytes per second, or a multiple of its time.
MIN_RATE = dict.fromkeys(["FP8_BLOCK", "INT4_G32", "INT4_G128", "NVFP4"], 0.8)
MAX_TIME = dict.fromkeys(["Q2_K", "Q3_K", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], 1.25)
# These are the GEMV splits to try, as in `matmul.GemvSplit`, by a matrix's number of columns.
SPLITS = {
    HIDDEN: [(3, 2, 1), (4, 2, 1), (12, 2, 1), (2, 4, 1), (3, 4, 1), (6, 4, 1)],
    WIDTH: [(1, 2, 1), (2, 2, 1), (1, 4, 1), (2, 4, 1)],
}


@dataclass
class Case:
    format: Format
    splits: dict[int, tuple[int, int, int]] = field(default_factory=dict)  # These replace the engine's defaults.
    is_staged: bool = True  # whether unaligned blocks pass through shared memory

    @property
    def layout(self) -> FfnLayout:
        return FfnLayout(HIDDEN, WIDTH, *[self.format] * 3)


class Layers:
    """Random tokens and their routing. In prefill, the tokens are spread evenly over one layer's experts."""

    def __init__(self, gpu: CudaDevice, tokens: int) -> None:
        self.gpu, self.is_prefill, assignments = gpu, tokens > 1, tokens * TOP_K
        self.count, self.experts = (1, min(EXPERTS, assignments)) if self.is_prefill else (DECODE_LAYERS, TOP_K)
        self.plain_x = torch.randn(tokens, HIDDEN).bfloat16()
        self.x = self.plain_x.to(gpu.torch_device)
        if self.tile_tokens(Format.Q4_K) != matmul.GEMV_TILE:  # The format chooses only between the GEMM's tiles.
            self.x = matmul.to_mma_order(self.x, torch.empty_like(self.x))
        self.inner, self.expert_outputs = (gpu.empty(torch.bfloat16, assignments, width) for width in (WIDTH, HIDDEN))
        ids = np.arange(assignments) % self.experts
        self.assignments = gpu.tensor(np.argsort(ids, kind="stable")).int()
        self.starts = np.searchsorted(np.sort(ids), np.arange(self.experts + 1))
        self.graphs: list[Callable[[], None]] = []  # kept, since their shared pool must not lose its last graph

    def tile_tokens(self, format: Format) -> int:
        return matmul.routed_tile(self.gpu, Case(format).layout, len(self.x), len(self.x) * TOP_K / EXPERTS)

    def tiles(self, format: Format, addresses: list[int]) -> matmul.Tiles:
        size = self.tile_tokens(format)
        table = [
            (address, first | min(size, end - first) << 32)
            for address, start, end in zip(addresses, self.starts, self.starts[1:], strict=False)
            for first in range(start, end, size)
        ]
        return matmul.Tiles(self.gpu.tensor(np.array(table)), self.assignments, size)

    def launch(self, gpu: Any, case: Case, layers: list[matmul.Tiles]) -> None:
        gate_and_up, down = matmul.ffn_shapes(case.layout)
        own_split = matmul.gemv_split
        with patch.multiple(
            matmul,
            gemv_split=lambda shape, *sizes: case.splits.get(shape.columns) or own_split(shape, *sizes),
            ALIGNED_ROWS=matmul.ALIGNED_ROWS if case.is_staged else set(Format),
        ):
            for tiles in layers:
                matmul.routed_matmul(gpu, gate_and_up, tiles, self.x, self.inner)
                matmul.routed_matmul(gpu, down, tiles, self.inner, self.expert_outputs)

    def compile(self, case: Case, pool: ThreadPoolExecutor) -> None:
        def run_cuda(name: str, constants: Any, *_: object, **__: object) -> None:
            pool.submit(compile_cuda, name, constants, self.gpu.target)

        compiler = SimpleNamespace(run_cuda=run_cuda, uses_wgmma=self.gpu.uses_wgmma)
        self.launch(compiler, case, [self.tiles(case.format, [0])])

    def expert_and_result(self, format: Format) -> tuple[Tensor, Tensor]:
        layout = Case(format).layout
        expert = random_ffn(layout, seed=0)
        return expert, Kernels().ffn(self.plain_x[:CHECKED_TOKENS], Ffn(expert, layout))

    def measure(self, case: Case, expert: Tensor, expected: Tensor) -> tuple[float, float]:
        """Returns the seconds per layer, and the worst relative error of an expert's output."""
        store = expert.to(self.gpu.torch_device).repeat(self.count, self.experts, 1)
        layers = [self.tiles(case.format, [copy.data_ptr() for copy in layer]) for layer in store]
        self.expert_outputs.fill_(torch.nan)
        self.graphs.append(self.gpu.capture(lambda: self.launch(self.gpu, case, layers)))
        seconds = median_seconds(self.graphs[-1]) / self.count
        found = self.expert_outputs.view(-1, TOP_K, HIDDEN)[:CHECKED_TOKENS].float().cpu()
        return seconds, ((found - expected[:, None]).norm(dim=2) / expected[:, None].norm(dim=2)).max().item()


def median_seconds(replay: Callable[[], None]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3


def variants(format: Format) -> list[Case]:
    splits = [Case(format, {columns: split}) for columns in SPLITS for split in SPLITS[columns]]
    return [Case(format, is_staged=False), *splits]


def verdict(format: Format, time_ratio: float, rate_ratio: float) -> str:
    if format.name in MIN_RATE:
        return "pass" if rate_ratio >= MIN_RATE[format.name] else "FAIL"
    if format.name in MAX_TIME:
        return "pass" if time_ratio <= MAX_TIME[format.name] else "FAIL"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    others = ["IQ1_S", "IQ1_M", "MXFP4", "Q4_0", "Q4_1", "IQ4_XS", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0"]
    others += ["Q8_PLANES", "BF16"]
    parser.add_argument("--formats", nargs="+", choices=Format.__members__, default=[*MIN_RATE, *MAX_TIME, *others])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--splits", action="store_true", help="also try other splits of a row, and no staging")
    mode.add_argument("--prompt", type=int, default=1, metavar="TOKENS", help="time prefill instead of decode")
    options = parser.parse_args()

    formats = [Format[name] for name in dict.fromkeys(["Q4_K", *options.formats])]
    cases = [case for format in formats for case in [Case(format), *(variants(format) if options.splits else [])]]
    torch.manual_seed(0)
    layers = Layers(CudaDevice(), options.prompt)
    sources_digest()  # builds gguf's grids, which threads must not do at once
    with ThreadPoolExecutor() as pool:
        for case in cases:
            layers.compile(case, pool)
        experts = dict(zip(formats, pool.map(layers.expert_and_result, formats), strict=True))

    print(f"{layers.gpu.name}: {options.prompt} tokens, top-{TOP_K} of {layers.experts} experts; medians of {REPLAYS}")
    print(f"{'format':>10} {'us':>8} {'GB/s':>6} {'time':>5} {'rate':>5} {'error':>7}  (time and rate over Q4_K's)")
    baseline, wrong = None, []
    for case in cases:
        seconds, error = layers.measure(case, *experts[case.format])
        rate = layers.experts * case.layout.nbytes / seconds
        baseline = baseline or (seconds, rate)
        ratios = seconds / baseline[0], rate / baseline[1]
        outcome = "" if layers.is_prefill else verdict(case.format, *ratios)
        change = case.splits or ("" if case.is_staged else "not staged")
        if not error < TOLERANCE:  # so that NaN is wrong too
            outcome = "WRONG"
            wrong.append(case.format.name)
        print(
            f"{case.format.name:>10} {seconds * 1e6:8.1f} {rate / 1e9:6.0f} {ratios[0]:5.2f} {ratios[1]:5.2f} "
            f"{error:7.4f}  {outcome:5} {change}"
        )
    if wrong:
        raise SystemExit(f"wrong results in {', '.join(dict.fromkeys(wrong))}")


if __name__ == "__main__":
    main()
