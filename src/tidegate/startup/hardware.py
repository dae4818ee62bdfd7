"""Finds the hardware to plan for, from a preset, the user's figures or this machine, without allocating VRAM."""

from dataclasses import dataclass, replace

from tidegate.checkpoint.stored import StoredModel
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.memory.gpus import installed_gpus
from tidegate.memory.host import HostMemory
from tidegate.planning.plan import Machine, Plan
from tidegate.planning.planner import make_plan
from tidegate.planning.presets import Preset, preset_for, presets
from tidegate.planning.rank_share import rank_share
from tidegate.planning.rocm_limits import check_rocm_limits
from tidegate.planning.roofline import Speeds
from tidegate.units import GIB, MIB

DRIVER_BYTES = 512 * MIB  # A CUDA context takes this much VRAM before anything is allocated.
HIDDEN_VRAM_BYTES = 410 * MIB  # The driver keeps about this much of a GPU's advertised VRAM.
# A GPU without a preset is assumed to be a mid-range one on PCIe 4, with two channels of DDR5.
TYPICAL_DESKTOP = Speeds(memory=500e9, arithmetic=50e12, pcie=32e9, host_memory=90e9, peer=32e9)


@dataclass(frozen=True)
class HardwareOverrides:
    """The user's figures, each of which replaces the preset's or this machine's. Bandwidths are in GB/s."""

    hardware: str | None = None  # a preset's name
    vram_gib: float | None = None
    vram_bandwidth: float | None = None
    ram_bandwidth: float | None = None
    pcie_bandwidth: float | None = None
    disk_bandwidth: float | None = None

    def applied_to(self, speeds: Speeds) -> Speeds:
        given = {
            "memory": self.vram_bandwidth,
            "host_memory": self.ram_bandwidth,
            "pcie": self.pcie_bandwidth,
            "disk": self.disk_bandwidth,
        }
        return replace(speeds, **{name: gb_s * 1e9 for name, gb_s in given.items() if gb_s})


@dataclass(frozen=True)
class Hardware:
    """The memory and the speeds that one rank has."""

    title: str
    machine: Machine
    speeds: Speeds
    has_preset: bool  # Without one, the speeds that the user did not give are those of a typical desktop.
    is_this_machine: bool
    ranks_on_node: int

    def rank_settings(self, settings: Settings) -> Settings:
        """Returns the settings that each rank would plan with."""
        device = "cpu" if self.machine.gpu_bytes is None else settings.device
        cache_ram_mib = settings.cache_ram_mib and settings.cache_ram_mib // self.ranks_on_node
        return replace(settings, device=device, cache_ram_mib=cache_ram_mib)


@dataclass(frozen=True)
class _Gpu:
    title: str
    free_bytes: int | None  # None where memory is unified
    preset: Preset | None
    ranks: int = 1  # the number of ranks that share this GPU


def find_hardware(settings: Settings, given: HardwareOverrides, host_bytes: int | None, on_node: int = 0) -> Hardware:
    """Returns one rank's hardware.

    `host_bytes` is each node's free RAM. `on_node` is the number of ranks on a node, by default one for each GPU.
    """
    named_preset = presets()[given.hardware] if given.hardware else None
    ranks = settings.split.ranks
    node_gpus = named_preset.node_gpus if named_preset else None
    on_node = on_node or min(ranks, node_gpus or ranks)
    if host_bytes is None:
        host_bytes = _default_host_bytes(named_preset, on_node)
    if gpu := _find_gpu(settings, given, named_preset, on_node):
        free = None if gpu.free_bytes is None else gpu.free_bytes - gpu.ranks * DRIVER_BYTES
        preset = gpu.preset
        node = replace(settings.machine(host_bytes, free), is_amd=bool(preset and preset.family == "amd"))
    else:
        node, preset = Machine(settings.host_bytes(host_bytes), None), named_preset
    speeds = preset.speeds if preset else TYPICAL_DESKTOP
    sockets = min(on_node, 2) if preset and preset.node_gpus else 1
    speeds = given.applied_to(replace(speeds, host_memory=speeds.host_memory * sockets))
    return Hardware(
        title=gpu.title if gpu else "CPU",
        machine=rank_share(node, on_node, gpu.ranks if gpu else 1) if ranks > 1 else node,
        speeds=replace(speeds, host_memory=speeds.host_memory / on_node, disk=speeds.disk / on_node),
        has_preset=bool(gpu and preset),
        is_this_machine=not (given.hardware or given.vram_gib),
        ranks_on_node=on_node,
    )


def hardware_for_serving(settings: Settings, on_node: int) -> Hardware:
    """Returns this machine. nvidia-smi does not list AMD's GPUs, so PyTorch is asked for those."""
    import torch

    preset = None
    if torch.version.hip and settings.device != "cpu" and torch.cuda.is_available():
        found = preset_for(torch.cuda.get_device_name())
        preset = next((name for name, other in presets().items() if other == found), None)
    hardware = find_hardware(settings, HardwareOverrides(preset), HostMemory().available_bytes(), on_node)
    return replace(hardware, is_this_machine=True)


def plan_for(model: StoredModel, settings: Settings, hardware: Hardware) -> Plan:
    """Returns the plan that `serve` would make on `hardware`, or raises its refusal."""
    settings = hardware.rank_settings(settings)
    footprint, memory_config = settings.footprint(model), settings.memory_config()
    if hardware.machine.is_amd:
        check_rocm_limits(footprint, hardware.machine, memory_config)
    return make_plan(footprint, hardware.machine, memory_config)


def _default_host_bytes(preset: Preset | None, ranks_on_node: int) -> int:
    if preset is None:
        return HostMemory().available_bytes()
    return preset.host_bytes * (ranks_on_node if preset.node_gpus else 1)  # A server's preset gives RAM per GPU.


def _find_gpu(settings: Settings, given: HardwareOverrides, preset: Preset | None, ranks: int) -> _Gpu | None:
    if given.vram_gib:
        if settings.device == "cpu" or (preset and preset.gpu_bytes is None):
            raise TidegateError("--vram needs a GPU with memory of its own; give this machine's memory with --ram")
        title = f"{preset.title if preset else 'GPU'} with {given.vram_gib:g} GiB"
        return _Gpu(title, int(given.vram_gib * GIB) - HIDDEN_VRAM_BYTES, preset)
    if settings.device == "cpu":
        return None
    if preset:
        return _Gpu(preset.title, preset.gpu_bytes, preset)
    if gpus := installed_gpus()[:ranks]:
        if len(gpus) < ranks and settings.collectives != "gloo":
            raise TidegateError(
                f"nvidia-smi finds GPUs for {len(gpus)} of {ranks} ranks; name a preset with --hardware"
            )
        smallest = min(gpus, key=lambda gpu: gpu.free_bytes or 0)
        return _Gpu(smallest.name, smallest.free_bytes, preset_for(smallest.name), -(-ranks // len(gpus)))
    if settings.device == "cuda":
        raise TidegateError("nvidia-smi finds no GPU; name one with --hardware, or use --device cpu")
    return None
