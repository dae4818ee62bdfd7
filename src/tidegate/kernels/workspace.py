"""Activations' memory: a stack in a buffer that someone else owns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tidegate.kernels.layout import aligned


class Workspace:
    def __init__(self) -> None:
        self.move_to(torch.empty(0, dtype=torch.uint8))

    def move_to(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._used = 0

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Uninitialised, and valid until the innermost scope ends."""
        start, nbytes = self._used, math.prod(shape) * dtype.itemsize
        self._used += aligned(nbytes)
        assert self._used <= len(self._buffer), "the plan left too little workspace"
        return self._buffer[start : start + nbytes].view(dtype).view(shape)

    @contextmanager
    def scope(self) -> Iterator[None]:
        used = self._used
        yield
        self._used = used
