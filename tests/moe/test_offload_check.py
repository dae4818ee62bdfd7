"""`benchmarks/check_offload.py` patches the engine's internals, so it is run here at a small size."""

import math

from benchmarks import check_offload
from tests.support.engines import engine_for
from tests.support.tiny import write_laguna
from tidegate.kernels.cuda.kernels import CudaKernels
from tidegate.moe.offload.cpu_split import CpuSplit


def test_the_check_passes_offloading_and_notices_dropped_misses(tmp_path, gpu, monkeypatch):
    routed_buffers = CudaKernels.routed_buffers

    def stale_buffers(*arguments):
        """At full size, the workspace takes slabs that held quantized experts, some of whose bytes read as NaN."""
        buffers = routed_buffers(*arguments)
        buffers.outputs.fill_(math.nan)
        return buffers

    monkeypatch.setattr(CudaKernels, "routed_buffers", stale_buffers)
    for name, value in {"PROMPTS": [8, 520], "STEPS": 2, "FIRST_TOKEN": 70}.items():
        monkeypatch.setattr(check_offload, name, value)
    monkeypatch.setattr(CpuSplit, "prefers_streaming", lambda *prediction: True)
    model = write_laguna(tmp_path, num_hidden_layers=2, num_experts=8)
    expected = check_offload.replies_of(engine_for(model))
    engine = engine_for(model, gpu, expert_cache_percent=25, cpu_share=0.5)
    offloaded = check_offload.median_errors(expected, check_offload.replies_of(engine))
    dropped = check_offload.median_errors(expected, check_offload.replies_without_misses(engine))
    assert max(offloaded) < check_offload.TOLERANCE < min(dropped)
