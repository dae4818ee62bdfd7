"""Prints the microseconds that one core takes for one expert, by instruction set, weight format and number of tokens.

python benchmarks/cpu_kernels.py [--formats Q4_K Q8_0] [--tokens 1 8] [--instruction-sets avx2]

Each figure is the best of several runs in the thread's CPU time, so other programs disturb it little. The experts come
from RAM, as a miss does, and the last column is the time that PyTorch takes just to sum an expert's bytes from there.
cpu_experts.py measures many cores together.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor

from tidegate.kernels.cpu.library import CpuLibrary, instruction_sets
from tidegate.kernels.layout import FfnLayout
from tidegate.kernels.quant.formats import Format

sys.path.append(str(Path(__file__).parents[1]))
from benchmarks.cpu_experts import HIDDEN, WIDTH, fill_store


def microseconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.thread_time()
    function(*arguments)
    return 1e6 * (time.thread_time() - start)


def one_run(library: CpuLibrary, experts: dict[FfnLayout, Iterator[Tensor]], token_counts: list[int]) -> Tensor:
    """Returns the times by format and number of tokens, and then that of a plain read.

    The formats take turns, so that a busy moment does not spoil all the runs of one.
    """
    times = []
    for tokens in token_counts:
        x, rows, out = torch.randn(tokens, HIDDEN), torch.arange(tokens), torch.zeros(tokens, HIDDEN)
        for layout, cold in experts.items():
            addresses = torch.full((tokens,), next(cold).data_ptr())
            times.append(microseconds(library.ffn, x, layout, addresses, rows, out))
    times += [microseconds(torch.sum, next(cold).view(torch.int64)) for cold in experts.values()]
    return torch.tensor(times).view(-1, len(experts)).T


def main() -> None:
    usable = instruction_sets()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--formats", nargs="+", default=list(Format.__members__), choices=Format.__members__, metavar="NAME"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32], help="tokens for each expert")
    parser.add_argument("--instruction-sets", nargs="+", default=usable[:-1] or usable, choices=usable)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument(
        "--megabytes", type=int, default=500, help="of experts to cycle through; 0 keeps one of each format"
    )
    options = parser.parse_args()

    torch.set_num_threads(1)
    formats = [Format[name] for name in dict.fromkeys(["Q4_K", *options.formats])]
    layouts = [FfnLayout(HIDDEN, WIDTH, format, format, format) for format in formats]
    copies = max(1, math.ceil(options.megabytes * 10**6 / sum(layout.nbytes for layout in layouts)))
    experts: dict[FfnLayout, Iterator[Tensor]] = {
        layout: cycle(fill_store(layout, copies * layout.nbytes)) for layout in layouts
    }
    for instruction_set in options.instruction_sets:
        library = CpuLibrary(1, instruction_set)
        runs = [one_run(library, experts, options.tokens) for _ in range(options.runs)]
        library.close()
        best = torch.stack(runs).amin(dim=0).tolist()
        print(f"\n{instruction_set}: microseconds for an expert of 3 x {HIDDEN} x {WIDTH}, and their ratio to Q4_K's")
        print(f"{'tokens':14}" + "".join(f"{column:>8}     " for column in [*options.tokens, "read"]).rstrip())
        for format, times in zip(formats, best, strict=True):
            cells = (f"{taken:8.0f} {taken / base:3.1f}x" for taken, base in zip(times, best[0], strict=True))
            print(f"{format.name:14}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
