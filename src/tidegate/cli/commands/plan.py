"""`tidegate plan` shows what `serve` would do with the same flags. It reads only headers, and does not use the GPU."""

import math
import sys
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

from tidegate.checkpoint.headers import read_headers
from tidegate.checkpoint.transforms.shard import ParallelConfig
from tidegate.cli.commands import serve
from tidegate.cli.compat import emit
from tidegate.cli.flags import Parser, sequence_length, settings_from
from tidegate.config.parsers import number
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.planning.catalogue import catalogue_files
from tidegate.planning.estimate import bytes_on_disk, estimate_decode
from tidegate.planning.plan import Machine, Plan
from tidegate.planning.planner import longest_context, max_concurrent_sequences
from tidegate.planning.presets import presets
from tidegate.planning.rocm_limits import longest_resident_context
from tidegate.planning.roofline import (
    Bound,
    Speeds,
    bytes_sent,
    collectives_per_step,
    decode_bound,
    decode_bytes,
    prefill_bound,
)
from tidegate.planning.summary import describe
from tidegate.startup.choose_file import DEFAULT_DEPTH, choose_file
from tidegate.startup.hardware import Hardware, HardwareOverrides, find_hardware, plan_for
from tidegate.units import GIB

HARDWARE_FLAGS = {field.name for field in fields(HardwareOverrides)}


def main(arguments: list[str]) -> int:
    plan_flags, given = _parse(arguments)
    if "emit" in plan_flags:
        if plan_flags.keys() & HARDWARE_FLAGS - {"hardware"}:
            raise TidegateError("--emit knows a machine only by --hardware; leave --vram and the bandwidths out")
        command = emit.command_for(plan_flags, given)
        for note in command.notes:
            print(note, file=sys.stderr)
        print(command.text)
    elif stray := sorted(plan_flags.keys() - HARDWARE_FLAGS - {"depth"}):
        raise TidegateError(f"--{stray[0]} describes another server's command; add --emit, or leave it out")
    elif "model" not in given:
        raise TidegateError("there is no model to plan for; see tidegate plan --help")
    else:
        print("\n".join(_report(given, settings_from(HardwareOverrides, plan_flags), plan_flags.get("depth"))))
    return 0


def _report(given: dict[str, Any], overrides: HardwareOverrides, depth: int | None) -> list[str]:
    settings = settings_from(Settings, given | {"model": Path(given["model"])})
    host_bytes = None if settings.ram_gib is None else int(settings.ram_gib * GIB)
    hardware = find_hardware(settings, overrides, host_bytes)
    if files := catalogue_files(given["model"]):
        choice = choose_file(files, settings, hardware)
        return choice.describe() + _describe_plan(choice.best.plan, settings, hardware, depth)
    plan = plan_for(read_headers(given["model"], settings.dflash, settings.revision), settings, hardware)
    return _describe_plan(plan, settings, hardware, depth)


def _describe_plan(plan: Plan, settings: Settings, hardware: Hardware, depth: int | None) -> list[str]:
    footprint, machine, split = plan.footprint, hardware.machine, settings.split
    memory_config = hardware.rank_settings(settings).memory_config()
    if (depth := depth or min(DEFAULT_DEPTH, plan.context)) > plan.context:
        raise TidegateError(f"--depth is beyond the context of {plan.context:,} tokens; lower it, or raise -c")
    streams = max_concurrent_sequences(plan, depth) * split.data
    longest = (longest_resident_context if machine.is_amd else longest_context)(footprint, machine, memory_config)
    lines = [
        *([_describe_ranks(split, hardware)] if split.ranks > 1 else []),
        *describe(plan, f"{hardware.title}: {_describe_free_memory(machine)}"),
        f"limits   -c can be up to {longest:,}; requests of {depth:,} tokens run {streams} at a time",
        f"reads    {decode_bytes(footprint, depth, split=split) / 1e9:.2f} GB per token, at a depth of {depth:,}",
    ]
    if count := collectives_per_step(footprint, split):
        lines.append(
            f"sends    {bytes_sent(footprint, split, 1) / 1e6:.2f} MB per token, in {count} collectives per step"
        )
    if hardware.has_preset:
        lines += _describe_bounds(plan, hardware.speeds, split, depth, streams)
    return lines + _describe_estimate(plan, hardware, split, depth)


def _describe_estimate(plan: Plan, hardware: Hardware, split: ParallelConfig, depth: int) -> list[str]:
    speeds, estimate = hardware.speeds, estimate_decode(plan, hardware.speeds, depth, split)
    times = ", ".join(f"{seconds * 1e3:.1f} ms {cause}" for cause, seconds in estimate.seconds.items())
    bandwidths = {} if plan.machine.gpu_bytes is None else {"VRAM": speeds.memory}
    if not plan.machine.is_unified:
        bandwidths["RAM"] = speeds.host_memory
    if not plan.machine.has_one_memory:
        bandwidths["PCIe"] = speeds.pcie
    if bytes_on_disk(plan):
        bandwidths["disk"] = speeds.disk
    assumed = ", ".join(f"{name} {rate / 1e9:,.4g}" for name, rate in bandwidths.items())
    hint = "" if hardware.has_preset else "; --hardware names one of the known machines"
    return [
        f"estimate about {estimate.tokens_per_s:,.0f} tok/s of decode in one stream, not measured: {times}",
        f"assumes  these bandwidths in GB/s, which flags can change: {assumed}{hint}",
    ]


def _describe_ranks(split: ParallelConfig, hardware: Hardware) -> str:
    nodes = math.ceil(split.ranks / hardware.ranks_on_node)
    where = f", on {nodes} nodes, but the bounds ignore the network" if nodes > 1 else ""
    return f"ranks    {split.summary}{where}. Sizes are per rank, and speeds are for all ranks together"


def _describe_free_memory(machine: Machine) -> str:
    if machine.is_unified:
        return f"{machine.host_bytes / GIB:.1f} GiB of unified memory free"
    vram = "" if machine.gpu_bytes is None else f"{machine.gpu_bytes / GIB:.1f} GiB of VRAM to use, "
    return f"{vram}{machine.host_bytes / GIB:.1f} GiB of RAM free"


def _describe_bounds(plan: Plan, speeds: Speeds, split: ParallelConfig, depth: int, streams: int) -> list[str]:
    def at_most(bound: Bound) -> str:
        return f"at most {bound.tokens_per_s:,.0f} tok/s, set by {bound.resource}"

    footprint, share = plan.footprint, plan.gpu_share
    warm = decode_bound(footprint, speeds, depth, split=split)
    lines = [f"decode   {at_most(warm)}"]
    if share < 1:
        lines[0] += ", if the expert cache never misses"
        cold = decode_bound(footprint, speeds, depth, hit_rate=share, split=split)
        if cold.tokens_per_s < warm.tokens_per_s:
            lines.append(f"         {at_most(cold)}, if it hits {share:.0%} of the time, as random routing would")
    elif streams > 1:
        together = decode_bound(footprint, speeds, depth, streams, split=split)
        lines.append(f"         {at_most(together)}, over {streams} streams that route independently")
    prefill = prefill_bound(footprint, speeds, depth, plan.chunk_tokens, share, split)
    return [*lines, f"prefill  {at_most(prefill)}, for a prompt of {depth:,}"]


def _parse(arguments: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns this command's flags and those of `serve`. They are split by hand, as argparse reads -hf as -h."""
    parser, plan_flags, others, words = _parser(), [], [], iter(arguments)
    for word in words:
        if word.partition("=")[0] in parser.arities:
            plan_flags += [word, *islice(words, parser.arities.get(word, 0))]
        else:
            others.append(word)
    return vars(parser.parse_args(plan_flags)), serve.parse(others)


def _parser() -> Parser:
    description = (
        "Shows the memory plan that serve would make, an estimate of its speed, and upper bounds. No weight is read. "
        "It takes every command line that serve does, and MODEL may also be a config.json alone. With a short name "
        "such as laguna, it shows which file serve would choose, and needs no network."
    )
    parser = Parser("plan", description, "MODEL")
    parser.add_argument(
        "--depth",
        type=sequence_length,
        metavar="N",
        help=f"the context length to compute speeds at (default: {DEFAULT_DEPTH})",
    )
    add = parser.add_argument_group(
        "the machine", "Each flag replaces one figure of the preset, or of this machine. --ram GIB is its free RAM."
    ).add_argument
    add(
        "--hardware",
        type=str.lower,
        choices=presets(),
        metavar="NAME",
        help="a hardware preset: %(choices)s (default: this machine)",
    )
    add("--vram", dest="vram_gib", type=number(float, 1, 2**20), metavar="GIB", help="the nominal VRAM of each GPU")
    for name, meaning in {
        "vram": "the bandwidth of VRAM",
        "ram": "the bandwidth of RAM: 51 for two channels of DDR4-3200, 90 for DDR5-5600",
        "pcie": "the bandwidth of PCIe: 16 lanes give 16 on PCIe 3, 32 on PCIe 4 and 63 on PCIe 5",
        "disk": f"the read speed of the disk, for experts that do not fit in RAM (default: {Speeds.disk / 1e9:g})",
    }.items():
        add(f"--{name}-bandwidth", type=number(float, 0.01, 1e6), metavar="GB/S", help=meaning)
    emit.add_flags(parser)
    return parser
