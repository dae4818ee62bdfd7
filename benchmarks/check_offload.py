"""Checks that a model gives the same log-probabilities with offloaded experts as with all of them in VRAM.

    python benchmarks/check_offload.py MODEL [--vram-gib 32]

It compares prompts whose misses are fetched on demand, and prompts whose misses are streamed. It then drops the experts
that miss the cache, and fails unless each comparison notices.
"""

import argparse
import math
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from tidegate.engine.engine import Engine
from tidegate.engine.load import load_engine
from tidegate.engine.messages import Failed, Request, Sampling, Token
from tidegate.engine.settings import Settings
from tidegate.kernels.cuda.dispatch import Dispatched
from tidegate.kernels.cuda.kernels import RoutedBuffers
from tidegate.moe.gpu_experts import GpuExperts
from tidegate.moe.offload.cpu_split import CpuSplit
from tidegate.moe.offload.prefill_stream import PrefillStream

TOLERANCE = 0.03  # nats, for the median step
PROMPTS = {
    "on demand": [8] * 3 + [64] * 2 + [400] * 2 + [900] * 2 + [9000],  # three graphs, no graph, and two chunks
    "streamed": [900] * 2 + [2500] * 2 + [9000],  # Only a step that is too large for a graph can stream.
}
STEPS = 12
FIRST_TOKEN = 1000  # The prompts avoid the special tokens below this one.

Replies = list[list[Token]]


def replies_by_path(engine: Engine) -> dict[str, Replies]:
    """Forces each path in turn, since the engine's own choice depends on the machine."""
    replies = {}
    for path, lengths in PROMPTS.items():
        with patch.object(CpuSplit, "prefers_streaming", return_value=path == "streamed"):
            replies[path] = replies_of(engine, lengths)
    return replies


def replies_of(engine: Engine, lengths: list[int]) -> Replies:
    replies: Replies = [[] for _ in lengths]
    for number, length in enumerate(lengths):
        prompt = [FIRST_TOKEN + (7001 * number + i) % (engine.vocab - FIRST_TOKEN) for i in range(length)]
        engine.submit(Request(number, prompt, STEPS, Sampling(temperature=0), logprobs=20, is_cacheable=False))
        while engine.busy:
            for event in engine.step():
                if isinstance(event, Failed):
                    raise SystemExit(f"the prompt of {length} tokens failed: {event}")
                if isinstance(event, Token):
                    replies[number].append(event)
    return replies


def load(model: Path, context: int, fit_target_mib: int) -> Engine:
    return load_engine(Settings(model, "cuda", context, fit_target_mib=fit_target_mib), print, lambda done, total: None)


def run_resident(model: Path) -> dict[str, Replies]:
    engine = load(model, 16384, 512)
    assert not engine.plan.streams_experts, "this GPU does not hold the model"
    return replies_by_path(engine)


def replies_without_misses(engine: Engine) -> dict[str, Replies]:
    """Returns the replies with zeros for the outputs of the experts that miss the cache. The engine is then closed."""
    dispatch = GpuExperts._dispatch

    def dispatch_into_zeros(experts: GpuExperts, *arguments: Any) -> tuple[Dispatched, RoutedBuffers]:
        work, buffers = dispatch(experts, *arguments)
        buffers.outputs.zero_()
        return work, buffers

    def only_hits(experts: GpuExperts, layer: int, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        work, buffers = experts._dispatch(layer, x, ids)
        experts._ops.routed_ffn(experts._store.layouts[layer], work.hits, buffers)
        return buffers.outputs

    kept_alive = dict(engine.runner._model_graphs._graphs)  # the graphs' shared pool must not lose its last one
    engine.runner._model_graphs._graphs.clear()
    with (
        patch.object(GpuExperts, "_dispatch", dispatch_into_zeros),
        patch.object(GpuExperts, "_cached", only_hits),
        patch.object(PrefillStream, "compute", lambda *arguments: None),
    ):
        replies = replies_by_path(engine)
    engine.close()
    kept_alive.clear()
    return replies


def step_error(expected: Token, actual: Token) -> float:
    """The RMS difference over the top 20. A token missing from the other list counts as equal to its last."""
    others = dict(actual.alternatives)
    floor = min(others.values())
    squares = [(value - others.get(token, floor)) ** 2 for token, value in expected.alternatives]
    if any(map(math.isnan, [*squares, *others.values()])):  # a median, `min` or `max` would hide it
        raise SystemExit("a log-probability is NaN")
    return math.sqrt(statistics.fmean(squares))


def median_errors(expected: Replies, actual: Replies) -> tuple[float, float]:
    """Returns the median error of the first tokens, and that of the decode steps until the replies diverge."""
    first, later = [], []
    for one, other in zip(expected, actual, strict=True):
        for step, pair in enumerate(zip(one, other, strict=True)):
            (later if step else first).append(step_error(*pair))
            if pair[0].id != pair[1].id:
                break
    return statistics.median(first), statistics.median(later or [math.inf])


def report(label: str, expected: dict[str, Replies], actual: dict[str, Replies]) -> list[float]:
    """Prints each path's median errors, and returns them all."""
    errors = {path: median_errors(expected[path], actual[path]) for path in PROMPTS}
    for path, (prefill, decode) in errors.items():
        print(f"{label}, {path}: prefill {prefill:.4f}, decode {decode:.4f}")
    return [error for pair in errors.values() for error in pair]


def passes(expected: dict[str, Replies], engine: Engine) -> bool:
    """Compares an engine that offloads with the expected replies, and closes it."""
    offloaded = report(f"offloaded (must be under {TOLERANCE})", expected, replies_by_path(engine))
    dropped = report(f"misses dropped (must be over {TOLERANCE})", expected, replies_without_misses(engine))
    return max(offloaded) < TOLERANCE < min(dropped)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--vram-gib", "--card-gib", type=float, default=32, help="the VRAM to offload from")
    options = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        resident = process.submit(run_resident, options.model).result()
    held_back_mib = torch.cuda.mem_get_info()[0] // 2**20 - int(options.vram_gib * 1024)
    engine = load(options.model, 262144, held_back_mib + 1024)
    assert engine.plan.streams_experts, "the model fits in that much VRAM"
    return 0 if passes(resident, engine) else 1


if __name__ == "__main__":
    sys.exit(main())
