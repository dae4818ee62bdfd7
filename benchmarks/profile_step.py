"""Times a model's steps on a GPU, and prints their time by kernel beside each kernel's roofline bound.

    python benchmarks/profile_step.py MODEL [--expert-cache-percent 42] [--streams 1 8] [--prompts 512 8192]

Kernels overlap, so each moment is charged to the running kernel that ends first.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tidegate.engine.engine import Engine
from tidegate.engine.load import load_engine
from tidegate.engine.messages import Request, Sampling, Token
from tidegate.engine.settings import Settings
from tidegate.kernels.cuda.device import CudaDevice
from tidegate.planning.roofline import kv_bytes_read

STEPS_PROFILED = 8
TICKS_PER_US = 20
numbers = itertools.count(1)
bytes_read: dict[str, list[int]] = defaultdict(list)  # the bytes of each `gemv` launch, by its label


def label(name: str, grid: tuple[int, ...], threads: int) -> str:
    if "nvjet" in name or "_gemm" in name:
        return "cuBLAS"
    return f"gemv {grid[0]}x{grid[1]}x{threads}" if name == "gemv" else name.removeprefix("void ")[:60]


def record_launches() -> None:
    launch = CudaDevice.run_cuda

    def run_cuda(
        gpu: CudaDevice, name: str, constants: Any, grid: tuple[int, int], threads: int, *rest: Any, **more: int
    ) -> None:
        if name == "gemv":
            matrix = constants["Top"].nbytes(constants["ROWS"], constants["COLUMNS"])
            bytes_read[label(name, grid, threads)].append(matrix * (1 + constants["GATED"]) * grid[1])
        launch(gpu, name, constants, grid, threads, *rest, **more)

    CudaDevice.run_cuda = run_cuda


def start(engine: Engine, length: int, replies: int) -> int:
    """Submits a prompt of consecutive token ids, from a new start each time so that no cache helps."""
    number = next(numbers)
    prompt = [1000 + (3001 * number + i) % (engine.vocab - 1000) for i in range(length)]
    engine.submit(Request(number, prompt, replies, Sampling(temperature=0)))
    return number


def await_tokens(engine: Engine, count: int) -> float:
    began = time.perf_counter()
    while count > 0:
        assert engine.busy, "the requests ended early"
        count -= sum(isinstance(event, Token) for event in engine.step())
    return time.perf_counter() - began


def charged_microseconds(runs: list[tuple[str, float, float]]) -> dict[str, float]:
    """Takes each launch's name, start and end. Returns the time of each name, and that in which nothing ran."""
    names, first = ["(idle)", *dict.fromkeys(name for name, _, _ in runs)], min(start for _, start, _ in runs)
    ticks = [(round((end - first) * TICKS_PER_US), round((start - first) * TICKS_PER_US), n) for n, start, end in runs]
    owners = np.zeros(max(ticks)[0], np.int16)
    for end, start, name in sorted(ticks, reverse=True):
        owners[start:end] = names.index(name)
    return dict(zip(names, np.bincount(owners, minlength=len(names)) / TICKS_PER_US, strict=True))


def print_kernels(work: Callable[[], object], steps: int, bounds: dict[str, float]) -> None:
    """`bounds` gives seconds a call for `gemv`, whose shapes differ, and seconds a step for the others."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    runs = [(label(k["name"], k["args"]["grid"], k["args"]["block"][0]), k["ts"], k["ts"] + k["dur"]) for k in kernels]
    launches = Counter(name for name, _, _ in runs)
    print(f"  {'kernel':60} {'calls':>6} {'us a step':>10} {'bound':>10}")
    for name, microseconds in sorted(charged_microseconds(runs).items(), key=lambda item: -item[1])[:20]:
        calls = launches[name] / steps
        bound = f"{1e6 * bounds[name] * (calls if name.startswith('gemv') else 1):10.0f}" if name in bounds else ""
        print(f"  {name:60} {calls:6.0f} {microseconds / steps:10.0f} {bound}")


def decode_bounds(engine: Engine, depth: int, streams: int, bandwidth: float) -> dict[str, float]:
    nbytes = {name: sum(sizes) / len(sizes) for name, sizes in bytes_read.items()}
    nbytes["decode_attention"] = streams * kv_bytes_read(engine.plan.footprint, depth)
    return {name: size / bandwidth for name, size in nbytes.items()}


def prefill_bounds(engine: Engine, length: int, flops: float) -> dict[str, float]:
    model, multiplications = engine.plan.footprint.model, defaultdict(float)
    for layer, config in zip(model.layers, model.config.layers, strict=True):
        ffns = [layer.ffn] * bool(layer.ffn) + list(layer.experts[: model.config.top_k])
        window = min(config.window or length, length)
        multiplications["gemm"] += sum(3 * ffn.gate.rows * ffn.gate.columns for ffn in ffns)
        multiplications["cuBLAS"] += sum(
            matrix.rows * matrix.columns for matrix in (*layer.attention.projections, layer.attention.output)
        )
        multiplications["prefill_attention"] += 2 * layer.attention.output.columns * window * (1 - window / length / 2)
    return {name: 2 * length * count / flops for name, count in multiplications.items()}


def decode(engine: Engine, depth: int, streams: int, bandwidth: float) -> None:
    requests = [start(engine, depth, 400) for _ in range(streams)]
    await_tokens(engine, 8 * streams)
    before = engine.stats()
    seconds = await_tokens(engine, 200 * streams) / 200
    after = engine.stats()
    fetched, on_cpu = after.expert_fetches - before.expert_fetches, after.experts_on_cpu - before.experts_on_cpu
    print(
        f"decode at {depth}, {streams} streams: {1e6 * seconds:.0f} us, "
        f"{streams / seconds:.1f} tok/s; per step, {fetched / 200:.1f} experts fetched, {on_cpu / 200:.1f} on the CPU"
    )
    bounds = decode_bounds(engine, depth + 200, streams, bandwidth)
    print_kernels(lambda: await_tokens(engine, STEPS_PROFILED * streams), STEPS_PROFILED, bounds)
    for request in requests:
        engine.cancel(request)
    while engine.busy:
        engine.step()


def prefill(engine: Engine, length: int, flops: float) -> None:
    def first_token() -> float:
        start(engine, length, 1)
        return await_tokens(engine, 1)

    seconds = sorted(first_token() for _ in range(3))[1]
    print(f"prefill of {length}: {1e3 * seconds:.1f} ms, {length / seconds:.0f} tok/s")
    print_kernels(first_token, 1, prefill_bounds(engine, length, flops))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--expert-cache-percent", type=float, default=100)
    parser.add_argument("--streams", type=int, nargs="*", default=[1])
    parser.add_argument("--depths", type=int, nargs="*", default=[512])
    parser.add_argument("--prompts", type=int, nargs="*", default=[8192])
    parser.add_argument("--bandwidth", type=float, default=3000, help="the bandwidth of VRAM, in GB/s")
    parser.add_argument("--tflops", type=float, default=798, help="the speed of the GPU's BF16 matmul")
    options = parser.parse_args()
    record_launches()
    context = max(options.depths + options.prompts) + 512
    settings = Settings(options.model, "cuda", context, expert_cache_percent=options.expert_cache_percent)
    engine = load_engine(settings, print, lambda done, total: None)
    for depth, streams in itertools.product(options.depths, options.streams):
        decode(engine, depth, streams, options.bandwidth * 1e9)
    for length in options.prompts:
        prefill(engine, length, options.tflops * 1e12)
    engine.close()


if __name__ == "__main__":
    main()
