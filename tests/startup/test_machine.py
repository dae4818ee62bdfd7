"""Machines unlike this one, each as a stand-in for what its driver, nvidia-smi and files report."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import pytest
import torch

from tests.support.refusals import refused
from tidegate.cli.main import main
from tidegate.engine.backends import base as backend
from tidegate.engine.backends import choose as choose_backend
from tidegate.engine.backends import diagnostics, machine_check
from tidegate.engine.backends.diagnostics import TorchBuild
from tidegate.engine.backends.machine_check import check_machine
from tidegate.engine.backends.memory_floor import memory_floor_bytes
from tidegate.engine.settings import Settings
from tidegate.kernels.cuda import driver as cuda_driver
from tidegate.llm import LLM
from tidegate.memory import gpus, page_cache
from tidegate.memory.cgroups import cpu_quota
from tidegate.memory.gpus import cuda_ordinals, installed_gpus
from tidegate.units import GIB, MIB

# The MiB and the compute capability of each.
KINDS = {
    "RTX 3060": (12288, (8, 6)),
    "RTX 3090": (24576, (8, 6)),
    "RTX 4080": (16376, (8, 9)),
    "RTX 4090": (24564, (8, 9)),
    "RTX 5090": (32607, (12, 0)),
    "P40": (24576, (6, 1)),
    "H100": (81559, (9, 0)),
    "H100 MIG 1g.10gb": (9984, (9, 0)),
    "GB10": (None, (12, 1)),
}
AUTO, CUDA_13 = Settings(Path()), TorchBuild("2.11.0+cu130", (13, 0))


class Libcuda:
    """Takes arguments as ctypes passes them. `seen` has each GPU's slot and kind, in CUDA's order."""

    def __init__(self, seen, version, status, pin_status):
        def answers(value_of):
            return lambda out, *arguments: setattr(out._obj, "value", value_of(*arguments))

        def kind(device):
            return KINDS[seen[device.value][1]]

        def attribute(number, device):
            mib, (major, minor) = kind(device)
            return {18: mib is None, 75: major, 76: minor}[number]

        self.cuInit = lambda flags: status
        self.cuGetErrorName = lambda status, out: setattr(out._obj, "value", b"CUDA_ERROR_UNKNOWN")
        self.cuDriverGetVersion = answers(lambda: version)
        self.cuDeviceGetCount = answers(lambda: len(seen))
        self.cuDeviceGet = answers(lambda ordinal: ordinal)
        self.cuDeviceGetAttribute = answers(attribute)
        self.cuDeviceTotalMem_v2 = answers(lambda device: (kind(device)[0] or 122000) * MIB)
        self.cuDeviceGetName = lambda out, size, device: setattr(out, "value", seen[device.value][1].encode())
        self.cuDeviceGetUuid_v2 = lambda out, device: setattr(out, "raw", uuid_of(seen[device.value][0]).bytes)
        self.cuMemAllocHost_v2 = lambda *arguments: pin_status
        for name in ("DevicePrimaryCtxRetain", "DevicePrimaryCtxRelease_v2", "CtxPushCurrent_v2", "CtxPopCurrent_v2"):
            setattr(self, f"cu{name}", lambda *arguments: 0)
        self.cuMemFreeHost = lambda memory: 0


def uuid_of(slot):
    return UUID(bytes=bytes([0xA0 + slot]) * 16)


def write_program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Builds one with these GPUs in its slots. The programs on its PATH are in `tmp_path / "bin"`."""

    def build(*kinds, seen=None, version=13000, status=0, pin_status=0, torch_build=CUDA_13, mig="[N/A]", wsl=False):
        rows = [
            f"{kind}, {mib - 500 if mib else '[N/A]'}, {mib or '[N/A]'}, GPU-{uuid_of(slot)}, {major}.{minor}, {mig}"
            for slot, kind in enumerate(kinds)
            for mib, (major, minor) in [KINDS[kind]]
        ]
        if rows:
            write_program(tmp_path / ("wsl" if wsl else "bin") / "nvidia-smi", "\n".join(f"echo '{r}'" for r in rows))
        seen = list(enumerate(kinds)) if seen is None else seen

        def library():
            if version is None:
                raise OSError("libcuda.so.1: cannot open shared object file")
            return Libcuda(seen, version, status, pin_status)

        monkeypatch.setattr(cuda_driver, "_library", library)
        monkeypatch.setattr(cuda_driver, "WSL_DEVICE", tmp_path if wsl else tmp_path / "absent")
        monkeypatch.setattr(diagnostics, "torch_build", lambda: torch_build)
        cuda_driver.find_driver.cache_clear()

    write_program(tmp_path / "bin/gcc", "exit 0")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    for name in ("CUDA_VISIBLE_DEVICES", "CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(gpus, "WSL_FOLDER", str(tmp_path / "wsl"))
    monkeypatch.setattr(diagnostics, "AMD_DEVICE", tmp_path / "kfd")
    monkeypatch.setattr(diagnostics, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    machine_check._warn_once.cache_clear()
    yield build
    cuda_driver.find_driver.cache_clear()


def names():
    return [gpu.name for gpu in installed_gpus()]


@pytest.mark.parametrize(
    ("kinds", "best"),
    [(("RTX 4080", "RTX 3090"), "RTX 3090"), (("RTX 3090", "RTX 4090"), "RTX 4090"), (("P40", "RTX 3060"), "RTX 3060")],
)
@pytest.mark.parametrize("cuda_reverses", [False, True])
def test_plan_and_serve_take_the_largest_gpu_that_works(machine, monkeypatch, kinds, best, cuda_reverses):
    seen = list(enumerate(kinds))[:: -1 if cuda_reverses else 1]
    machine(*kinds, seen=seen)
    assert names()[0] == best
    current = [0]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(is_integrated=0))
    monkeypatch.setattr("tidegate.kernels.cuda.device.CudaDevice", lambda: seen[current[-1]][1])
    assert choose_backend.choose_backend(AUTO).device == best
    assert check_machine(AUTO) == AUTO


def test_ranks_take_like_gpus_in_cudas_order(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    machine("H100", "H100", "H100", seen=[(2, "H100"), (0, "H100")])
    assert [gpu.uuid for gpu in installed_gpus()] == [f"GPU-{uuid_of(slot)}" for slot in (2, 0)]
    assert cuda_ordinals(2) == [0, 1]


def test_a_visible_number_is_cudas_and_not_nvidia_smis(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    machine("RTX 3090", "RTX 4080", seen=[(1, "RTX 4080")])
    assert [(gpu.name, gpu.free_bytes) for gpu in installed_gpus()] == [("RTX 4080", 15876 * MIB)]


@pytest.mark.parametrize(
    ("visible", "expected"), [("GPU-a1", ["RTX 4080"]), ("1,7,0", ["RTX 4080"]), ("GPU-a", []), ("", []), ("-1", [])]
)
def test_visible_gpus_are_read_as_cuda_reads_them(machine, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine("RTX 3090", "RTX 4080", version=None)
    assert names() == expected


def test_containers_that_work_are_not_refused(machine, tmp_path):
    machine(seen=[(0, "H100")])  # no nvidia-smi
    assert (names(), check_machine(AUTO)) == (["H100"], AUTO)
    write_program(tmp_path / "bin/nvidia-smi", "echo 'Failed to initialize NVML'; exit 9")
    assert (names(), check_machine(AUTO)) == (["H100"], AUTO)
    machine("H100", "H100", seen=[(5, "H100 MIG 1g.10gb")], mig="Enabled")
    assert [(gpu.name, gpu.free_bytes) for gpu in installed_gpus()] == [("H100 MIG 1g.10gb", 9984 * MIB)]
    assert check_machine(AUTO) == AUTO
    machine("H100", torch_build=TorchBuild("2.14.0", (13, 2)))  # a minor version ahead of the driver
    assert check_machine(AUTO) == AUTO


def test_pytorch_has_the_last_word_on_whether_there_is_a_gpu(machine, monkeypatch):
    machine("H100", version=None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert check_machine(AUTO) == AUTO


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"torch_build": TorchBuild("2.11.0+cpu")}, "is a CPU build; install"),
        ({"version": 12080}, "supports CUDA 12.8, and PyTorch needs 13.0; install driver 580"),
        ({"version": None}, "libcuda.so.1, is missing; install"),
        ({"status": 999}, "CUDA_ERROR_UNKNOWN"),
        ({"version": 12080, "wsl": True}, "580 or later in Windows"),
    ],
)
def test_a_gpu_is_never_left_idle_without_the_reason(machine, caplog, fault, said):
    machine("RTX 4090", **fault)
    assert check_machine(AUTO).device == "cpu"
    choose_backend.choose_backend(AUTO).close()
    (warning,) = caplog.messages
    assert "Running on the CPU" in warning
    assert said in warning
    with refused(said):
        check_machine(Settings(Path(), device="cuda"))


def test_only_a_machine_without_a_gpu_runs_on_the_cpu_in_silence(machine, caplog, tmp_path):
    machine(version=None)
    assert (check_machine(AUTO).device, caplog.messages) == ("cpu", [])
    (tmp_path / "pci/0000:01:00.0").mkdir(parents=True)
    for name, text in {"vendor": "0x10de\n", "class": "0x030000\n"}.items():
        (tmp_path / "pci/0000:01:00.0" / name).write_text(text)
    check_machine(AUTO)
    assert "install NVIDIA's driver" in caplog.text


@pytest.mark.parametrize(
    ("kind", "fault", "said"),
    [
        ("P40", {}, "too old: its compute capability is 6.1"),
        ("RTX 5090", {"torch_build": TorchBuild("2.11.0+cu126", (12, 6))}, "this GPU needs 12.8"),
        ("RTX 4090", {"wsl": True, "pin_status": 2}, "512 MiB of pinned memory"),
    ],
)
def test_a_gpu_that_would_fail_is_refused_before_the_model_is_looked_for(machine, kind, fault, said):
    machine(kind, **fault)
    with refused(said):
        LLM("/no/such/model.gguf")
    assert check_machine(Settings(Path(), device="cpu")).device == "cpu"


def test_triton_needs_a_compiler_and_headers_unless_it_has_a_cache(machine, tmp_path):
    machine("H100")
    write_program(tmp_path / "bin/gcc", "echo 'fatal error: Python.h: No such file' >&2; exit 1")
    with refused(r"Python.h: No such file.*apt install .*python3\.\d+-dev"):
        check_machine(AUTO)
    (tmp_path / "bin/gcc").unlink()
    with refused("no gcc or clang; install"):
        check_machine(AUTO)
    (tmp_path / "triton/KEY").mkdir(parents=True)
    (tmp_path / f"triton/KEY/cuda_utils{sysconfig.get_config_var('EXT_SUFFIX')}").touch()
    assert check_machine(AUTO) == AUTO


def test_this_machines_compiler_and_pytorch_are_read():
    assert diagnostics._examine_compiler().detail.endswith("with Python's headers")
    assert diagnostics.torch_build().version == torch.__version__


def test_the_gpu_is_found_on_wsl2(machine):
    machine("RTX 5090", wsl=True)
    assert [gpu.free_bytes for gpu in installed_gpus()] == [32107 * MIB]
    assert check_machine(AUTO) == AUTO


def test_check_reports_the_machine_without_a_server(machine, capsys):
    machine("RTX 5090")
    assert main(["check", "--machine"]) == 0
    assert "GPU      RTX 5090, 31.8 GiB, compute capability 12.0" in capsys.readouterr().out
    machine("RTX 5090", version=12080)
    assert main(["check", "--machine"]) == 1
    assert "driver   PROBLEM: the driver supports CUDA 12.8" in capsys.readouterr().out


def test_a_spark_keeps_more_memory_free_unless_told_otherwise(machine, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    machine("H100")
    assert memory_floor_bytes(AUTO) == 512 * MIB
    machine("GB10")
    assert memory_floor_bytes(AUTO) == 2 * GIB
    assert memory_floor_bytes(Settings(Path(), memory_floor_mib=0)) == 0
    assert memory_floor_bytes(Settings(Path(), device="cpu")) == 512 * MIB

    def room(settings):
        return settings.machine(115 * GIB, None).gpu_bytes - settings.memory_config().host_reserve

    assert room(AUTO) == room(Settings(Path(), memory_floor_mib=2048))
    assert room(AUTO) == room(Settings(Path(), memory_floor_mib=512)) - 3 * GIB


def test_a_spark_drops_the_models_pages_before_and_while_loading(tmp_path, monkeypatch):
    shards = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    for name in (*shards, "other.gguf"):
        (tmp_path / name).write_bytes(b"weights")
    dropped, model = [], tmp_path / shards[0]

    def advise(descriptor, offset, length, advice):
        assert (offset, length, advice) == (0, 0, os.POSIX_FADV_DONTNEED)
        dropped.append(Path(f"/proc/self/fd/{descriptor}").readlink().name)

    monkeypatch.setattr(os, "posix_fadvise", advise)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(is_integrated=1))
    monkeypatch.setattr("tidegate.kernels.cuda.device.CudaDevice", lambda: sorted(dropped))
    assert choose_backend.choose_backend(Settings(model)).device == shards  # before the GPU was opened

    drops_so_far = []
    report = page_cache.dropping_cached_pages(model, lambda done, total: drops_so_far.append(len(dropped) // 2 - 1))
    for quarters in range(1, 7):
        report(quarters * GIB // 4, 6 * GIB // 4)
    assert drops_so_far == [0, 0, 0, 1, 1, 2]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("own", "parent", "cores"), [(None, None, None), (250, None, 2.5), (800, 50, 0.5)])
def test_the_tightest_cpu_quota_counts(tmp_path, version, own, parent, cores):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text("3:cpu,cpuacct:/pod/box\n2:cpuset:/\n" if version == 1 else "0::/pod/box\n")
    kind = "cgroup cgroup rw,cpu,cpuacct" if version == 1 else "cgroup2 cgroup2 rw"
    (tmp_path / "self/mountinfo").write_text(f"2 1 0:2 / {tmp_path} rw x:1 - {kind}\n")
    (tmp_path / "pod/box").mkdir(parents=True)
    for folder, quota in ((tmp_path / "pod/box", own), (tmp_path / "pod", parent)):
        files = {
            1: {"cpu.cfs_quota_us": quota or -1, "cpu.cfs_period_us": 100},
            2: {"cpu.max": f"{quota or 'max'} 100"},
        }
        for name, text in files[version].items():
            (folder / name).write_text(f"{text}\n")
    assert cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(
    ("cores", "allowed", "quota", "threads"),
    [(8, 16, None, 8), (8, 8, None, 7), (16, 8, None, 7), (8, 16, 4, 3), (1, 1, None, 1), (None, 4, None, 3)],
)
def test_a_spare_cpu_costs_a_core_only_without_smt(monkeypatch, cores, allowed, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(allowed))
    monkeypatch.setattr(backend.psutil, "cpu_count", lambda logical: cores)
    monkeypatch.setattr(backend, "cpu_quota", lambda: quota)
    assert backend.usable_cores(spare_cpus=1) == threads


@pytest.mark.parametrize(("quota", "threads"), [(None, 16), (2.5, 2), (0.5, 1), (64, 16)])
def test_the_cpu_quota_caps_the_threads(monkeypatch, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(32))
    monkeypatch.setattr(backend.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(backend, "cpu_quota", lambda: quota)
    assert backend.usable_cores() == threads


def test_every_triton_launch_names_fp_fusion():
    from tidegate.kernels.cuda.device import CudaDevice
    from tidegate.kernels.torch_gpu import TorchGpu

    launches = []
    for kind in (CudaDevice, TorchGpu):
        kind.run_triton(SimpleNamespace(uses_pdl=True), {(1,): lambda **options: launches.append(options)}, (1,))
    assert [options["enable_fp_fusion"] for options in launches] == [True, True]


def test_run_installs_the_tested_torch_on_a_python_that_has_wheels(tmp_path):
    """Each stand-in Python runs the script's questions under its own version, and logs all else that it is asked."""
    root, folder, log = Path(__file__).parents[2], tmp_path / "bin", tmp_path / "log"
    (tmp_path / "run").write_text((root / "run").read_text())
    write_program(folder / "nvidia-smi", "exit 0")
    for program in ("dirname", "uname", "touch", "rm", "mkdir", "cp"):
        (folder / program).symlink_to(shutil.which(program))

    def install_python(name, minor):
        pretence = f"import sys; sys.version_info = 3, {minor}; sys.modules['ensurepip'] = sys"
        ask = f'exec {sys.executable} -S -c "{pretence}\n$2"'
        venv = 'mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/tidegate"'
        steps = f'[ "$1" = -c ] && {ask}\necho "{name} $*" >> {log}\n[ "$2" = venv ] && {{ {venv}; }}\n[ "$4" != show ]'
        write_program(folder / name, steps)

    def run():
        return subprocess.run(["/bin/bash", tmp_path / "run"], env={"PATH": folder}, capture_output=True, text=True)

    install_python("python3", 15)
    assert "found no Python from 3.11 to 3.14" in run().stderr
    assert not log.exists()
    install_python("python3.13", 13)
    assert run().returncode == 0
    assert log.read_text().startswith("python3.13 -m venv")
    assert f"install --requirement {tmp_path}/gpu-requirements.txt" in log.read_text()
