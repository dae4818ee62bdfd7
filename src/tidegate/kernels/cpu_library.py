"""The native CPU library, behind checks of every type and shape that it relies on."""

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import torch
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from tidegate.errors import TidegateError
from tidegate.kernels.formats import Format
from tidegate.kernels.layout import FfnLayout

# As in `native/mailbox.h`.
MAILBOX_PAIRS = 512
MAILBOX_BYTES = 6528

LIBRARY_PATH = Path(__file__).with_name("libtidegate_cpu.so")

_PLANE_COLUMNS = {
    Format.FP8_BLOCK: 16,
    Format.INT4_G32: 32,
    Format.INT4_G128: 128,
    Format.INT8_G128: 128,
    Format.NVFP4: 16,
    Format.Q8_PLANES: 32,
}


class CpuLibrary:
    """Arithmetic on a pool of `threads` threads, of which the caller is one. Calls from several threads take turns.

    Weights that are integer codes meet activations rounded to 8 bits in groups of 16; other weights meet them in fp32.
    """

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        usable = instruction_sets()
        self.instruction_set = instruction_set or usable[0]
        if self.instruction_set not in usable:
            raise ValueError(f"this processor has {', '.join(usable)}, but not {instruction_set}")
        if threads < 1:
            raise ValueError(f"the library needs at least one thread, not {threads}")
        self._handle = c_void_p()
        _raise_failure(_native().tg_open(threads, usable.index(self.instruction_set), byref(self._handle)))
        self._served_tensors: list[Tensor] = []
        self._release = weakref.finalize(self, _release, self._handle, self._served_tensors)

    def close(self) -> None:
        """Stop all threads. No call may be under way."""
        self._release()

    def linear(self, x: Tensor, data: Tensor, format: Format, rows: int, out: Tensor) -> None:
        """out [T, rows] = x [T, columns] times the transposed matrix. The rows of `out` may lie any distance apart."""
        tokens, columns = x.shape
        _check("x", x, torch.float32, (tokens, columns))
        _check_matrix(data, format, rows, columns)
        _check("out", out, torch.float32, (tokens, rows), strided_rows=True)
        matrix = data.data_ptr(), format.value, rows, columns
        self._call("tg_linear", x.data_ptr(), tokens, *matrix, out.data_ptr(), out.stride(0))

    def expand(self, data: Tensor, format: Format, rows: int, columns: int, row_ids: Tensor, out: Tensor) -> None:
        """out [T, columns] = the matrix's rows `row_ids` [T]."""
        count = row_ids.numel()
        _check_matrix(data, format, rows, columns)
        _check("row_ids", row_ids, torch.int64, (count,))
        _check("out", out, torch.float32, (count, columns))
        self._call("tg_expand", data.data_ptr(), format.value, rows, columns, row_ids.data_ptr(), count, out.data_ptr())

    def ffn(self, x: Tensor, layout: FfnLayout, addresses: Tensor, tokens: Tensor, out: Tensor) -> None:
        """out[p] = down(silu(gate(v)) * up(v)), for v = x[tokens[p]] and the network at host address addresses[p].

        The caller keeps those networks in memory. Pairs with the same address share one pass over it.
        """
        rows, pairs = x.shape[0], addresses.numel()
        _check("x", x, torch.float32, (rows, layout.hidden))
        _check("addresses", addresses, torch.int64, (pairs,))
        _check("tokens", tokens, torch.int64, (pairs,))
        _check("out", out, torch.float32, (pairs, layout.hidden))
        work = addresses.data_ptr(), tokens.data_ptr(), pairs
        self._call("tg_ffn", x.data_ptr(), rows, _native_layout(layout), *work, out.data_ptr())

    def serve(self, mailbox: Tensor, x: Tensor, out: Tensor, layouts: Sequence[FfnLayout]) -> None:
        """Until `close`, answer each job posted in `mailbox` with `ffn`, from a native thread."""
        rows, hidden = x.shape
        _check("mailbox", mailbox, torch.uint8, (MAILBOX_BYTES,))
        _check("x", x, torch.bfloat16, (rows, hidden))
        _check("out", out, torch.float32, (MAILBOX_PAIRS, hidden))
        if mailbox.data_ptr() % 64:
            raise ValueError("the mailbox must start on a cache line")
        if {layout.hidden for layout in layouts} != {hidden}:
            raise ValueError(f"there must be at least one layout, and each must be as wide as x, {hidden}")
        table = (_FfnLayout * len(layouts))(*map(_native_layout, layouts))
        self._call("tg_serve", mailbox.data_ptr(), x.data_ptr(), rows, out.data_ptr(), table, len(layouts))
        self._served_tensors.extend([mailbox, x, out])

    def served(self) -> tuple[int, float]:
        """The bytes of experts read and the seconds spent on all jobs so far. Raises if a job was malformed."""
        nbytes, seconds = c_uint64(), c_double()
        self._call("tg_served", byref(nbytes), byref(seconds))
        return nbytes.value, seconds.value

    def _call(self, function: str, *arguments: object) -> None:
        if not self._handle:
            raise RuntimeError("the CPU library is closed")
        _raise_failure(getattr(_native(), function)(self._handle, *arguments))


def instruction_sets() -> list[str]:
    """Those that the library has for this processor, the fastest first."""
    names = map(_native().tg_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def column_multiple(format: Format) -> int:
    """What the number of a matrix's columns must be a multiple of."""
    if format.is_rowwise:
        return max(16, GGML_QUANT_SIZES[GGMLQuantizationType(format.value)][0])
    return _PLANE_COLUMNS[format]


class _FfnLayout(ctypes.Structure):
    _fields_ = (
        *[(name, c_int) for name in ("hidden", "width", "gate", "up", "down")],
        *[(name, c_uint64) for name in ("up_offset", "down_offset", "bytes")],
    )


@cache
def _native() -> ctypes.CDLL:
    if not LIBRARY_PATH.exists():
        raise TidegateError(f"{LIBRARY_PATH.name} has not been built: run `./run`, or install with `pip install .`")
    library = ctypes.CDLL(str(LIBRARY_PATH))
    address, layout = c_void_p, POINTER(_FfnLayout)
    signatures: dict[str, list[type]] = {
        "tg_instruction_set": [c_int],
        "tg_open": [c_int, c_int, address],
        "tg_close": [address],
        "tg_linear": [address, address, c_int, address, c_int, c_int, c_int, address, c_int64],
        "tg_expand": [address, address, c_int, c_int, c_int, address, c_int, address],
        "tg_ffn": [address, address, c_int, layout, address, address, c_int, address],
        "tg_serve": [address, address, address, c_int, address, layout, c_int],
        "tg_served": [address, address, address],
    }
    for name, parameters in signatures.items():
        function = getattr(library, name)
        function.argtypes = parameters
        function.restype = None if name == "tg_close" else c_char_p
    return library


def _release(handle: c_void_p, served_tensors: list[Tensor]) -> None:
    _native().tg_close(handle)
    handle.value = None
    served_tensors.clear()


def _raise_failure(message: bytes | None) -> None:
    if message is not None:
        raise RuntimeError(message.decode())


@cache
def _native_layout(layout: FfnLayout) -> _FfnLayout:
    _matrix_bytes(layout.gate, layout.width, layout.hidden)
    _matrix_bytes(layout.up, layout.width, layout.hidden)
    _matrix_bytes(layout.down, layout.hidden, layout.width)
    formats = layout.gate.value, layout.up.value, layout.down.value
    return _FfnLayout(layout.hidden, layout.width, *formats, layout.up_offset, layout.down_offset, layout.nbytes)


@cache
def _matrix_bytes(format: Format, rows: int, columns: int) -> int:
    """Refuses a shape that the format cannot have."""
    if columns <= 0 or columns % column_multiple(format):
        raise ValueError(f"{format.name} needs a multiple of {column_multiple(format)} columns, not {columns}")
    return format.nbytes(rows, columns)


def _check_matrix(data: Tensor, format: Format, rows: int, columns: int) -> None:
    """The matrix is the start of `data`, which may go on."""
    _check("data", data, torch.uint8, (max(_matrix_bytes(format, rows, columns), data.numel()),))
    if data.data_ptr() % 2:
        raise ValueError("a matrix must start at an even address")


def _check(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], strided_rows: bool = False) -> None:
    dense = tensor.is_contiguous() or (strided_rows and tensor.stride(-1) == 1)
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu or not dense:
        found = f"{tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}"
        raise ValueError(f"{name} must be contiguous {dtype} {list(shape)} on the CPU, not {found}")
