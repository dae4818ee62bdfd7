"""Every GPU kernel compiles for each GPU, within its shared memory. TIDEGATE_ALL_CARDS=1 adds the rarer ones."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.delta_nets import HYBRID_KERNELS
from tidegate.kernels.cuda.compiler import CUDA_SOURCES

ARCHITECTURES = [86, 90, 120] + ([89, 100, 121] if os.environ.get("TIDEGATE_ALL_CARDS") else [])
TRITON = {
    "add_norm",
    "decode_logits",
    "prefill_logits",
    "rope_and_cache",
    "prefill_attention",
    "decode_attention",
    "merge_splits",
    *HYBRID_KERNELS,
}


def test_every_kernel_compiles():
    script = Path(__file__).parents[1] / "support" / "compile_kernels.py"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    compilers = [
        subprocess.Popen(
            [sys.executable, script, str(architecture)], stdout=subprocess.PIPE, env=environment, text=True
        )
        for architecture in ARCHITECTURES
    ]
    outputs = [compiler.communicate()[0] for compiler in compilers]
    assert [compiler.returncode for compiler in compilers] == [0] * len(compilers)
    for output in outputs:
        assert {name.partition(":")[0] for name in output.split()} == TRITON | {
            f.stem for f in CUDA_SOURCES.glob("*.cu")
        }
