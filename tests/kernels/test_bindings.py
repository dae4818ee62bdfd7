"""Python's declarations of the native structs agree with the C++ ones in every field's name, offset and size."""

import ctypes
import subprocess

import pytest

from tests.support import emulator
from tidegate.kernels.cpu import bindings, host_cache, library
from tidegate.kernels.cuda import dispatch
from tidegate.kernels.cuda.compiler import KERNELS

HEADERS = [
    "cpu/csrc/delta_net.h",
    "cpu/csrc/operands.h",
    "cpu/csrc/host_cache.h",
    "cpu/csrc/mailbox.h",
    "cuda/csrc/moe_tables.cuh",
]
NUMPY_STRUCTS = {
    "FileExtent": host_cache.FILE_EXTENT,
    "HostExpert": host_cache.HOST_EXPERT,
    "HostSlot": host_cache.HOST_SLOT,
    "ExpertLocation": dispatch.EXPERT_LOCATION,
    "Slot": dispatch.SLOT,
    "StepRows": dispatch.STEP_ROWS,
    "Meter": dispatch.METER,
    "CpuSplit": dispatch.CPU_SPLIT,
    "CacheState": dispatch.CACHE_STATE,
}


def python_layouts():
    """Yields each struct's name and size, and the name, offset and size of each of its fields."""
    for struct in bindings.CStruct.__subclasses__():
        fields = [(name, getattr(struct, name).offset, ctypes.sizeof(ctype)) for name, ctype in struct._fields_]
        yield struct.__name__, ctypes.sizeof(struct), fields
    for struct, dtype in NUMPY_STRUCTS.items():
        yield struct, dtype.itemsize, [(name, offset, kind.itemsize) for name, (kind, offset) in dtype.fields.items()]
    yield "Mailbox", library.MAILBOX_BYTES, [("failed", library.MAILBOX_FAILED, 4)]


def test_python_and_cpp_lay_out_every_struct_alike():
    lines = [f'#include "{header}"' for header in HEADERS] + ["using namespace tg;"]
    lines.append(f"static_assert(MAILBOX_ASSIGNMENTS == {library.MAILBOX_ASSIGNMENTS});")
    for struct, nbytes, fields in python_layouts():
        lines.append(f'static_assert(sizeof({struct}) == {nbytes}, "{struct}");')
        for name, offset, size in fields:
            agrees = f"__builtin_offsetof({struct}, {name}) == {offset} && sizeof({struct}::{name}) == {size}"
            lines.append(f'static_assert({agrees}, "{struct}::{name}");')
    command = [*emulator.COMPILER, f"-I{emulator.HERE}", f"-I{KERNELS}", "-fsyntax-only", "-x", "c++", "-"]
    compiled = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True, check=False)
    assert compiled.returncode == 0, compiled.stderr


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError, match="ResidualUpdate has no field 'topk'"):
        bindings.ResidualUpdate().topk = 2
    with pytest.raises(AttributeError, match="Queries has no field 'head'"):
        bindings.Queries(head=2)
