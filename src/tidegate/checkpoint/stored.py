"""Describes where each of a model's weights is in the checkpoint's files. Nothing here holds a weight's bytes."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tidegate.checkpoint.config import ModelConfig
from tidegate.checkpoint.fingerprint import encode
from tidegate.errors import TidegateError
from tidegate.kernels.layout import FfnLayout
from tidegate.kernels.quant.formats import Format

Bytes = NDArray[np.uint8]
Opener = Callable[[Path], int]  # It returns a file's descriptor, which the caller closes.


def open_by_path(path: Path) -> int:
    return os.open(path, os.O_RDONLY)


@dataclass(frozen=True, slots=True)
class Extent:
    """A range of `nbytes` bytes in a file.

    A slice of a matrix may not be contiguous. It is then `runs` equal ranges whose starts are `stride` bytes apart.
    """

    path: Path
    offset: int
    nbytes: int
    runs: int = 1
    stride: int = 0

    def read_into(self, target: Bytes, opener: Opener = open_by_path) -> None:
        if self.runs > 1:  # Reading the gaps too is far quicker than a system call for each run.
            run = self.nbytes // self.runs
            spanned = np.empty(self.runs * self.stride, np.uint8)
            Extent(self.path, self.offset, len(spanned) - self.stride + run).read_into(spanned, opener)
            target[: self.nbytes].reshape(self.runs, run)[:] = spanned.reshape(self.runs, self.stride)[:, :run]
            return
        try:
            self._read_run(target[: self.nbytes].data, opener)
        except OSError as error:
            raise TidegateError(f"cannot read {self.path} ({error.strerror}); check the file and its disk") from error

    def _read_run(self, target: memoryview, opener: Opener) -> None:
        # This takes three system calls, where a Python file takes seven, and a model has up to 145,000 extents.
        descriptor, done = opener(self.path), 0
        try:
            while done < self.nbytes:  # Linux reads under 2 GiB a call, and a network file system may read less.
                if not (count := os.preadv(descriptor, [target[done:]], self.offset + done)):
                    raise TidegateError(f"{self.path} shrank while it was being read; download it again")
                done += count
        finally:
            os.close(descriptor)


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """A [rows, columns] matrix, or a vector as one row. Its extents, concatenated, are its bytes in `format`."""

    format: Format
    rows: int
    columns: int
    extents: tuple[Extent, ...]

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.rows, self.columns)

    def read_into(self, target: Bytes, opener: Opener = open_by_path) -> None:
        """Fills the start of `target`. Several threads may call this at the same time."""
        for extent in self.extents:
            extent.read_into(target, opener)
            target = target[extent.nbytes :]


@dataclass(frozen=True, slots=True)
class StoredFfn:
    """A SwiGLU feed-forward network: a routed expert, a shared expert, or a dense layer's FFN."""

    gate: StoredMatrix
    up: StoredMatrix
    down: StoredMatrix

    @property
    def matrices(self) -> tuple[StoredMatrix, StoredMatrix, StoredMatrix]:
        return self.gate, self.up, self.down

    @property
    def can_stay_on_disk(self) -> bool:
        """Whether the expert can be read from its file on demand.

        It cannot if it is quantised as it loads, or if it is a slice of columns, which would take thousands of reads.
        """
        return all(type(extent) is Extent and extent.runs == 1 for part in self.matrices for extent in part.extents)

    @property
    def layout(self) -> FfnLayout:
        return FfnLayout(self.gate.columns, self.gate.rows, self.gate.format, self.up.format, self.down.format)

    def read_into(self, target: Bytes, opener: Opener = open_by_path) -> None:
        layout = self.layout
        self.gate.read_into(target, opener)
        self.up.read_into(target[layout.up_offset :], opener)
        self.down.read_into(target[layout.down_offset :], opener)


@dataclass(frozen=True)
class StoredAttention:
    q: StoredMatrix
    k: StoredMatrix
    v: StoredMatrix
    gate: StoredMatrix | None  # the attention output's gate, with a row for each head or for each of its elements
    q_norm: StoredMatrix | None
    k_norm: StoredMatrix | None
    output: StoredMatrix

    @property
    def projections(self) -> list[StoredMatrix]:
        """The matrices that read the layer's input."""
        return [matrix for matrix in (self.q, self.k, self.v, self.gate) if matrix]

    @property
    def floats(self) -> list[StoredMatrix]:
        """The small weights, which are loaded as fp32."""
        return [norm for norm in (self.q_norm, self.k_norm) if norm]


@dataclass(frozen=True)
class StoredDeltaNet:
    """A gated delta net. Each value head's state is scaled by exp(decay * softplus(alpha(x) + dt_bias)) at a token."""

    qkv: StoredMatrix
    z: StoredMatrix  # the output's gate
    beta: StoredMatrix  # This and `alpha` have a row for each value head.
    alpha: StoredMatrix
    conv: StoredMatrix  # [the rows of qkv, conv_width], with the current token's weight last
    decay: StoredMatrix  # -exp(A_log)
    dt_bias: StoredMatrix
    norm: StoredMatrix  # All the value heads share it.
    output: StoredMatrix

    @property
    def projections(self) -> list[StoredMatrix]:
        return [self.qkv, self.z, self.beta, self.alpha]

    @property
    def floats(self) -> list[StoredMatrix]:
        return [self.conv, self.decay, self.dt_bias, self.norm]


@dataclass(frozen=True)
class StoredLayer:
    attention_norm: StoredMatrix
    attention: StoredAttention | StoredDeltaNet
    ffn_norm: StoredMatrix
    ffn: StoredFfn | None  # a dense layer's FFN, or an MoE layer's shared expert
    router: StoredMatrix | None
    router_bias: StoredMatrix | None
    experts: Sequence[StoredFfn]  # the routed experts, which all have one layout; empty in a dense layer
    ffn_gate: StoredMatrix | None = None  # a vector; the shared expert's output is scaled by sigmoid(ffn_gate . x)


@dataclass(frozen=True)
class StoredDrafter:
    """A DFlash draft model: dense sliding-window layers that use the target model's embedding and output head."""

    config: ModelConfig
    target_layers: tuple[int, ...]  # It reads the target's hidden states after each of these layers, in rising order.
    mask_token: int
    max_drafts: int
    target_norms: tuple[StoredMatrix, ...]  # a norm for each of those hidden states
    fc: StoredMatrix  # projects them to one hidden state: [hidden, len(target_layers) * hidden]
    context_norm: StoredMatrix
    layers: tuple[StoredLayer, ...]
    norm: StoredMatrix


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    embedding: StoredMatrix
    layers: tuple[StoredLayer, ...]
    norm: StoredMatrix
    head: StoredMatrix  # the same object as `embedding` when the two are tied
    drafter: StoredDrafter | None = None
    skipped: tuple[str, ...] = ()  # the parts of the checkpoint that are not loaded, in words for the user

    @property
    def all_layers(self) -> tuple[StoredLayer, ...]:
        """Returns the model's layers, followed by its drafter's."""
        return self.layers + (self.drafter.layers if self.drafter else ())

    def fingerprint(self) -> bytes:
        """Identifies the model to the KV cache, without reading its large matrices.

        It hashes the config, each layer's attention norm, the matrices' formats, and the names, sizes and modification
        times of their files. Stored conversations are found by this value, so it must never change for a model.
        """
        digest = hashlib.sha256(encode(self.config).encode())
        if self.drafter:
            digest.update(encode((self.drafter.config, self.drafter.target_layers)).encode())
        matrices = [self.embedding]
        for layer in self.all_layers:
            matrices += [layer.attention.projections[0], layer.attention.output]
            matrices += [network.down for network in (layer.ffn, *layer.experts) if network]
            norm = np.empty(layer.attention_norm.nbytes, np.uint8)
            layer.attention_norm.read_into(norm)
            digest.update(norm.data)
        digest.update(bytes(matrix.format.value for matrix in matrices))
        for path in sorted({matrix.extents[0].path for matrix in matrices}):
            digest.update(f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}".encode())
        return digest.digest()
