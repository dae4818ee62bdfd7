"""Placeholder tensors with the shapes and formats that a config.json implies, for planning without the weights."""

import re
from collections.abc import Callable
from itertools import accumulate, count

from tidegate.checkpoint.formats.fields import Fields
from tidegate.checkpoint.formats.tensors import TensorTable
from tidegate.checkpoint.stored import Extent, StoredMatrix
from tidegate.kernels.quant.formats import Format

UNQUANTISED = {"bfloat16": Format.BF16, "float16": Format.F16, "float32": Format.F32}
# The keys are a quantisation scheme's type, bits and group size.
QUANTISED = {
    ("float", 8, None): Format.FP8_BLOCK,
    ("float", 4, 16): Format.NVFP4,
    ("int", 4, 32): Format.INT4_G32,
    ("int", 4, 128): Format.INT4_G128,
    ("int", 8, 128): Format.INT8_G128,
}
EVERY_PROJECTION = "Linear"  # the target with which compressed-tensors means all linear layers

Matcher = Callable[[str], bool]


class ImpliedTensors(TensorTable):
    """Returns a placeholder for any tensor, in the format that `quantization_config` declares for its name."""

    def __init__(self, config: Fields) -> None:
        super().__init__(config.path, [])
        dtype = config.choice("dtype" if "dtype" in config else "torch_dtype", *UNQUANTISED, default="bfloat16")
        self._plain = UNQUANTISED[dtype]
        self._gates_each_element = config.values.get("gating") == "per-element"
        quantization = config.section("quantization_config")
        self._is_ignored = _matcher(quantization, "ignore", "ignored_layers", "modules_to_not_convert")
        self._groups = _groups(quantization)
        self._offsets = count()
        self._is_wrapped = "text_config" in config

    def is_wrapped(self) -> bool:
        return self._is_wrapped

    def gate_rows(self, stem: str, heads: int, head_dim: int) -> int:
        return heads * head_dim if self._gates_each_element else heads

    def vector(self, name: str, length: int) -> StoredMatrix:
        return self._placeholder(self._plain, 1, length)

    def small(self, name: str, rows: int, columns: int) -> StoredMatrix:
        return self._placeholder(self._plain, rows, columns)

    def floats(self, stem: str, rows: int, columns: int) -> StoredMatrix:
        return self._placeholder(self._plain, rows, columns)

    def matrix(self, stem: str, rows: int, columns: int) -> StoredMatrix:
        groups = [] if stem.endswith("embed_tokens") or self._is_ignored(stem) else self._groups
        return self._placeholder(
            next((format for matches, format in groups if matches(stem)), self._plain), rows, columns
        )

    def stack(self, stem: str, count: int, rows: int, columns: int, *, parts: int = 1) -> list[StoredMatrix]:
        return [self.floats(stem, rows, columns) for _ in range(count * parts)]

    def _placeholder(self, format: Format, rows: int, columns: int) -> StoredMatrix:
        """Each placeholder gets its own offset, so that an embedding and a head of one shape do not compare equal."""
        return StoredMatrix(format, rows, columns, (Extent(self.path, next(self._offsets), 0),))


def _groups(quantization: Fields) -> list[tuple[Matcher, Format]]:
    if quantization.values.get("quant_method") == "fp8":
        return [(lambda stem: stem != "lm_head", Format.FP8_BLOCK)]
    sections, groups = quantization.section("config_groups"), []
    for group in map(sections.section, sections.values):
        weights = group.section("weights")
        scheme = weights.get("type", str), weights.count("num_bits"), weights.get("group_size", int, 0) or None
        if scheme not in QUANTISED:
            raise group.unsupported(
                "weights", "block FP8, NVFP4, INT4 in groups of 32 or 128, or INT8 in groups of 128"
            )
        groups.append((_matcher(group, "targets"), QUANTISED[scheme]))
    return groups


def _matcher(fields: Fields, *keys: str) -> Matcher:
    """Matches the entries under `keys`. Each is `re:` and a pattern, or a module, which covers its submodules."""
    names, patterns = set(), []
    for key in keys:
        entries = fields.items(key, str, [])
        names.update(entries)
        try:
            patterns += [re.compile(entry.removeprefix("re:")) for entry in entries if entry.startswith("re:")]
        except re.error:
            raise fields.invalid(key, "valid regular expressions") from None

    def matches(stem: str) -> bool:
        modules = accumulate(stem.split("."), "{}.{}".format)
        return EVERY_PROJECTION in names or not names.isdisjoint(modules) or any(p.match(stem) for p in patterns)

    return matches
