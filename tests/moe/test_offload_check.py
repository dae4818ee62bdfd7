"""`benchmarks/check_offload.py` patches the engine's internals, so it is run here at a small size."""

import math
from unittest.mock import patch

from benchmarks import check_offload
from tests.support.engines import engine_for
from tests.support.tiny import write_laguna
from tidegate.kernels.cuda.kernels import CudaKernels
from tidegate.moe.offload.prefill_stream import PrefillStream


def test_the_check_passes_offloading_and_notices_dropped_misses(tmp_path, gpu, monkeypatch):
    routed_buffers = CudaKernels.routed_buffers

    def stale_buffers(*arguments):
        """At full size, the workspace takes slabs that held quantized experts, some of whose bytes read as NaN."""
        buffers = routed_buffers(*arguments)
        buffers.outputs.fill_(math.nan)
        return buffers

    monkeypatch.setattr(CudaKernels, "routed_buffers", stale_buffers)
    for name, value in {"PROMPTS": {"on demand": [8], "streamed": [520]}, "STEPS": 2, "FIRST_TOKEN": 70}.items():
        monkeypatch.setattr(check_offload, name, value)
    model = write_laguna(tmp_path, num_hidden_layers=2, num_experts=8)
    expected = check_offload.replies_by_path(engine_for(model))
    engine = engine_for(model, gpu, expert_cache_percent=25, cpu_share=0.5)
    with patch("tidegate.moe.gpu_experts.PrefillStream", wraps=PrefillStream) as stream:
        assert check_offload.passes(expected, engine)
    assert stream.call_count == 2, "the long prompt streams, with its misses and without them"
