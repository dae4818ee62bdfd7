"""The NEON kernels, cross-compiled and emulated, match the reference. It takes a minute, so it runs only when named:

apt-get install g++-aarch64-linux-gnu qemu-user cmake
pytest tests/support/neon/check.py
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor

from tests.support.cpu_support import exact_in_8_bits, ffn_reference, filled_layer, normal, rows_of, worst_row_error
from tests.support.weights import random_ffn, random_matrix
from tidegate.kernels.cpu.library import column_multiple
from tidegate.kernels.layout import FfnLayout, KvLayout, KvType
from tidegate.kernels.quant.dequantize import dequantize
from tidegate.kernels.quant.formats import Format
from tidegate.kernels.reference import Kernels

ROOT = Path(__file__).parents[3]
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, [COMPILER, EMULATOR, "cmake"])), reason=f"needs {COMPILER}, {EMULATOR} and cmake"
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Linked with the objects of the project's own build."""
    build = tmp_path_factory.mktemp("aarch64")
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_CXX_COMPILER={COMPILER}"]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, f"-DPython_EXECUTABLE={sys.executable}", *cross], check=True)
    subprocess.run(["cmake", "--build", build, "--parallel", "2"], check=True)
    sources = [Path(__file__).with_name("driver.cpp"), *build.rglob("*.cpp.o")]
    headers = ["-I", ROOT / "src/tidegate/kernels", "-I", ROOT / "src/tidegate/kernels/cpu/csrc"]
    subprocess.run([COMPILER, "-std=c++17", "-static", *headers, *sources, "-o", build / "driver"], check=True)
    return build / "driver"


def run(driver: Path, operation: str, shape: torch.Size, numbers: list[int], arrays: list[Tensor]) -> Tensor:
    command = [EMULATOR, "-cpu", "neoverse-n1", driver, operation, *map(str, [*shape, *numbers])]
    sent = b"".join(array.nbytes.to_bytes(8, "little") + array.numpy().tobytes() for array in arrays)
    received = subprocess.run(command, input=sent, stdout=subprocess.PIPE, check=True).stdout
    return torch.frombuffer(bytearray(received), dtype=torch.float32).view(shape)


@pytest.mark.parametrize("format", Format, ids=lambda format: format.name)
@pytest.mark.parametrize("tokens", [1, 3, 7, 13])
def test_linear_matches_reference(driver: Path, format: Format, tokens: int) -> None:
    for rows, columns in [(131, 512), (29, 3 * column_multiple(format))]:
        data, x = random_matrix(format, rows, columns, seed=3), 1e6 * exact_in_8_bits(tokens, columns)
        expected = x @ dequantize(data, format, rows, columns).T
        found = run(driver, "linear", expected.shape, [format.value, columns], [x, data])
        assert worst_row_error(found, expected) < 5e-5


@pytest.mark.parametrize(("format", "tolerance"), [(Format.Q4_K, 0.02), (Format.BF16, 1e-5)])
def test_ffn_matches_reference(driver: Path, format: Format, tolerance: float) -> None:
    layout = FfnLayout(512, 256, format, format, format)
    network, x = random_ffn(layout, seed=0), normal(3, layout.hidden)
    numbers = [layout.width, *[format.value] * 3, layout.up_offset, layout.down_offset, layout.nbytes]
    found = run(driver, "ffn", x.shape, numbers, [x, network, torch.arange(3)])
    assert worst_row_error(found, ffn_reference(x, network, layout)) < tolerance


@pytest.mark.parametrize("kv_type", KvType)
def test_attend_matches_reference(driver: Path, kv_type: KvType) -> None:
    layout, window = KvLayout(2, 128, kv_type), 200
    kv, rows = filled_layer(layout, [400, 90], window), rows_of([(0, 399, 1), (1, 55, 20)])
    q = normal(21, 18, 128)
    expected = Kernels().attend(q, None, 0.125, rows, kv)
    pages = [
        *kv.table.shape,
        kv.offset,
        layout.nbytes,
        layout.heads,
        layout.head_dim,
        list(KvType).index(kv_type),
        window,
    ]
    arrays = [q, kv.pool, kv.table, rows.positions, rows.sequences, rows.blocks]
    found = run(driver, "attend", expected.shape, [*pages, rows.decode_rows, len(rows.blocks)], arrays)
    assert worst_row_error(found, expected) < 1e-4
