"""These are the ctypes declarations of `cpu/csrc/exports.cpp`, and of the structs in the headers beside it."""

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_int, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from tidegate.errors import TidegateError

LIBRARY_PATH = Path(__file__).with_name("libtidegate_cpu.so")


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, ctype) for ctype, names in groups for name in names.split()]


class CStruct(ctypes.Structure):
    """Mirrors the C struct of the same name. Plain ctypes would accept a misspelt field, and leave the real one 0."""

    def __setattr__(self, name: str, value: object) -> None:
        if not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        super().__setattr__(name, value)


class FfnLayout(CStruct):
    _fields_ = _fields((c_int, "hidden width gate up down"), (c_uint64, "up_offset down_offset bytes"))


class Columns(CStruct):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "stride"))


class ResidualUpdate(CStruct):
    _fields_ = _fields((c_float, "scale"), (c_int, "top_k"), (c_void_p, "dense expert_outputs topk_weights"))


class Router(CStruct):
    _fields_ = _fields((c_void_p, "bias"), (c_int, "experts top_k is_softmax"), (c_float, "softcap scale"))


class Projections(CStruct):
    _fields_ = _fields((Columns, "q k v"), (c_void_p, "q_norm k_norm"), (c_float, "eps"), (c_int, "query_heads"))


class Rotation(CStruct):
    _fields_ = _fields((c_void_p, "cos sin partners"))


class Queries(CStruct):
    _fields_ = _fields(
        (c_void_p, "q"), (Columns, "gate"), (c_int, "heads gates_per_head"), (c_float, "scale"), (c_int, "is_sigmoid")
    )


class BatchRows(CStruct):
    _fields_ = _fields((c_void_p, "positions sequences blocks"), (c_int, "count decode_rows block_count"))


class Pages(CStruct):
    _fields_ = _fields(
        (c_void_p, "pool"),
        (c_int64, "pool_bytes"),
        (c_void_p, "table"),
        (c_int, "sequences table_width"),
        (c_int64, "offset page_bytes"),
        (c_int, "heads head_dim type window"),
    )


class DeltaNet(CStruct):
    _fields_ = _fields(
        (c_void_p, "conv decay dt_bias norm"),
        (c_float, "eps"),
        (c_int, "key_heads value_heads key_dim value_dim is_tiled"),
    )


class States(CStruct):
    _fields_ = _fields(
        (c_void_p, "pool"), (c_int64, "pool_bytes"), (c_void_p, "table"), (c_int64, "table_stride count")
    )


class HostCache(CStruct):
    _fields_ = _fields((c_void_p, "experts slots extents"), (c_int64, "expert_count slot_count clock"))


@cache
def native() -> ctypes.CDLL:
    if not LIBRARY_PATH.exists():
        raise TidegateError(f"{LIBRARY_PATH.name} has not been built: run `./run`, or install with `pip install .`")
    library = ctypes.CDLL(str(LIBRARY_PATH))
    handle = array = c_void_p
    signatures: dict[str, list[type]] = {
        "tg_instruction_set": [c_int],
        "tg_open": [c_int, c_int, POINTER(handle)],
        "tg_close": [handle],
        "tg_quantize_q8_0": [array, c_int, c_int64, array, c_int64, array],
        "tg_linear": [handle, array, c_int, array, c_int, c_int, c_int, array, c_int64],
        "tg_get_rows": [handle, array, c_int, c_int, c_int, array, c_int, array],
        "tg_ffn": [handle, array, c_int, POINTER(FfnLayout), array, array, c_int, array],
        "tg_rope_and_cache": [
            handle,
            POINTER(Projections),
            POINTER(Rotation),
            POINTER(BatchRows),
            POINTER(Pages),
            array,
        ],
        "tg_attend": [handle, POINTER(Queries), POINTER(BatchRows), POINTER(Pages), array],
        "tg_delta_net": [handle, POINTER(DeltaNet), POINTER(Columns), c_int, array, c_int, POINTER(States), array],
        "tg_add_norm": [handle, array, c_int, c_int, POINTER(ResidualUpdate), array, c_float, array],
        "tg_topk_experts": [handle, array, c_int, POINTER(Router), array, array],
        "tg_serve": [handle, array, array, c_int, array, c_int, POINTER(FfnLayout), c_int, POINTER(HostCache)],
        "tg_locate": [handle, POINTER(HostCache), array, c_int, c_int64, c_int, array],
        "tg_read": [handle, POINTER(HostCache), array, c_int, c_int64, array],
        "tg_check_mailbox": [handle],
    }
    for name, parameters in signatures.items():
        function = getattr(library, name)
        function.argtypes = parameters
        function.restype = None if name in ("tg_close", "tg_quantize_q8_0") else c_char_p
    return library
