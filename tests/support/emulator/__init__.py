"""Emulates a GPU with Triton's interpreter, and with the CUDA kernels compiled for the CPU.

Everything runs in order, so it finds mistakes of arithmetic, bookkeeping and alignment, but no race between streams.
"""

import ctypes
import hashlib
import subprocess
import tempfile
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from triton.runtime import interpreter

from tidegate.kernels.cuda.compiler import CUDA_SOURCES, KERNELS, sources_digest, specialised_source
from tidegate.kernels.cuda.device import CudaDevice, as_integer
from tidegate.kernels.device import Device
from tidegate.kernels.quant.tables import tables_header

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-O1", "-w", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-fno-strict-aliasing"]
COMPILER += ["-DTG_CHECK_ALIGNMENT"]

interpreters_conversion = interpreter._convert_float


def convert_float(values, source, target, rounding):
    """The interpreter truncates to BF16, where a GPU rounds."""
    if source.is_fp32() and target.is_bf16():
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    return interpreters_conversion(values, source, target, rounding)


interpreter._convert_float = convert_float
# Outside its debug mode the interpreter discards the results of its overflow checks, which take a fifth of its time.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def once_for_each_module(patch_language):
    """The interpreter patches Triton's language again at every call of a helper, which can take half of its time."""
    modules = set()

    def patch_once(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch_language(function)

    return patch_once


class PoisonedBuffer:
    """Loses its contents to NaNs, and notices a write while it has no memory."""

    def __init__(self, nbytes):
        self.tensor = torch.full((nbytes,), 255, dtype=torch.uint8)
        self.is_mapped = True

    def release(self):
        self.tensor.fill_(255)
        self.is_mapped = False

    def acquire(self):
        assert not self.is_mapped and self.tensor.min() == 255
        self.is_mapped = True


class EmulatedGpu(CudaDevice):
    architecture = 86
    multiprocessors = 2
    has_releasable_buffers = True
    upload, download, fill = Device.upload, Device.download, Device.fill
    capture, synchronize, describe = Device.capture, Device.synchronize, Device.describe

    def __init__(self):
        Device.__init__(self, "an emulated GPU")
        self._pinned = []

    def empty(self, dtype, *shape):
        """Fills the tensor with NaNs, so that reading what was never written shows."""
        tensor = super().empty(dtype, *shape)
        tensor.view(torch.uint8).fill_(255)
        return tensor

    def releasable(self, nbytes):
        return PoisonedBuffer(nbytes)

    def free_bytes(self):
        return 2**32

    def pin(self, memory):
        self._pinned.append(memory)
        return memory.data_ptr()

    def unpin(self, memory):
        self._pinned = [other for other in self._pinned if other.data_ptr() != memory.data_ptr()]

    def close(self):
        self._pinned.clear()

    def copy(self, target, source, nbytes):
        ctypes.memmove(target, source, nbytes)

    def stream(self, name, after):
        return nullcontext()

    def record_event(self):
        return None

    def is_complete(self, event):
        return True

    def run_triton(self, kernel, grid, *arguments, **options):
        with patch.object(interpreter, "_patch_lang", once_for_each_module(interpreter._patch_lang)):
            kernel[grid](*arguments, **options, PDL=False)

    def run_cuda(self, name, constants, grid, threads, *arguments, shared=0):
        file, _, entry = name.partition(":")
        library = library_of(specialised_source(file, constants))
        values = (ctypes.c_uint64 * 16)(*map(as_integer, arguments))
        library.launch(getattr(library, entry or file), *grid, threads, values)


@cache
def build_folder():
    """Returns the build folder, with what all kernels share already compiled, which is most of the work."""
    sources = b"".join((HERE / name).read_bytes() for name in ("ptx.cuh", "runtime.h", "runtime.cpp"))
    digest = hashlib.sha256(f"{sources_digest()}{COMPILER}".encode() + sources).hexdigest()
    folder = Path(tempfile.gettempdir(), f"tidegate-emulator-{digest[:16]}")
    if not (folder / "prelude.h.gch").exists():
        folder.mkdir(exist_ok=True)
        (folder / "tables.h").write_text(tables_header())
        (folder / "prelude.h").write_text('#include <ptx.cuh>\n#include "quant/csrc/all.h"\n')
        build(folder, ["-shared", "-O2", "-fno-semantic-interposition", HERE / "runtime.cpp"], folder / "runtime.so")
        build(folder, ["-x", "c++-header", folder / "prelude.h"], folder / "prelude.h.gch")
    return folder


@cache
def library_of(source):
    folder = build_folder()
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()[:24]}.so"
    if not path.exists():
        # The runtime brings the standard libraries with it, and linking them again would be slow.
        linking = ["-shared", "-nostdlib", "-Wl,--no-as-needed", folder / "runtime.so"]
        build(folder, [*linking, "-include", folder / "prelude.h", "-x", "c++", "-", "-lgcc"], path, source)
    return ctypes.CDLL(str(path))


def build(folder, arguments, target, source=None):
    includes = [f"-I{path}" for path in (HERE, folder, KERNELS, CUDA_SOURCES)]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        subprocess.run([*COMPILER, *includes, *arguments, "-o", f"{scratch}/out"], input=source, text=True, check=True)
        Path(scratch, "out").replace(target)
