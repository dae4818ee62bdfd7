"""The catalogue, the choice of a file from it, and the estimate of speed that goes with the choice."""

import re
import shlex
import socket
from dataclasses import replace
from pathlib import Path

import pytest
from torch.distributed import TCPStore

from tests.support import laguna_s, tiny
from tidegate import LLM
from tidegate.checkpoint.open import imply_model
from tidegate.cli.commands import plan
from tidegate.engine.settings import Settings
from tidegate.errors import TidegateError
from tidegate.memory.host import HostMemory
from tidegate.planning.catalogue import catalogue_files
from tidegate.planning.estimate import estimate_decode
from tidegate.startup import choose_file, resolve
from tidegate.startup.hardware import HardwareOverrides, find_hardware, plan_for
from tidegate.units import GIB

FILES = {re.split("[-]GGUF:|2.1-(?!GGUF)", file.name)[1]: file for file in catalogue_files("laguna")}
QWEN_FILES = catalogue_files("qwen3.6-35b-a3b") + catalogue_files("qwen3.5-122b-a10b")
JULY_Q4_K_M = replace(FILES["Q4_K_M"], formats={"_exps": "Q4_K", ".": "Q8_0"})
PUBLISHED_GB = {
    "FP8": 131.29,
    "Q4_K_M": 96.03,
    "NVFP4": 99.70,
    "INT4": 99.7,
    "UD-Q4_K_XL": 73.4,
    "UD-IQ4_XS": 57.6,
    "UD-Q3_K_XL": 54.1,
    "UD-IQ3_S": 48.4,
    "UD-IQ3_XXS": 44.3,
    "UD-Q2_K_XL": 39.68,
}


@pytest.fixture(autouse=True)
def downloaded(monkeypatch):
    """Maps the names of the files that are on this machine to their paths."""
    paths = {}
    monkeypatch.setattr(choose_file, "find_downloaded", paths.get)
    return paths


@pytest.fixture
def planned(capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("planning used the network"))

    def planned(flags, name="laguna"):
        assert plan.main([name, *shlex.split(flags)]) == 0
        return dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())

    return planned


@pytest.mark.parametrize("tag", FILES)
def test_a_row_plans_to_the_published_size(tag):
    footprint = Settings(Path()).footprint(FILES[tag].imply_model())
    assert (footprint.non_expert_bytes + footprint.expert_bytes) / 1e9 == pytest.approx(PUBLISHED_GB[tag], rel=0.01)
    assert FILES[tag].gb == pytest.approx(PUBLISHED_GB[tag], abs=0.05)


@pytest.mark.parametrize("file", QWEN_FILES, ids=lambda file: file.name)
def test_a_row_of_qwens_plans_to_its_size(file):
    footprint = Settings(Path()).footprint(file.imply_model())
    assert (footprint.non_expert_bytes + footprint.expert_bytes) / 1e9 == pytest.approx(file.gb, rel=0.01)


@pytest.mark.parametrize(
    ("name", "hardware", "tag"), [("qwen3.6-35b-a3b", "h200", "Q8_0"), ("Qwen3.5-122B-A10B", "dgx-spark", "UD-Q5_K_XL")]
)
def test_qwens_short_names_choose_a_file(planned, name, hardware, tag):
    assert planned(f"--hardware {hardware}", name)["model"].split()[0].endswith(f"-GGUF:{tag}")


def test_the_packaged_config_is_the_models(tmp_path):
    assert FILES["UD-Q2_K_XL"].imply_model().config == imply_model(laguna_s.write_config(tmp_path, None)).config


@pytest.mark.parametrize(
    ("flags", "best", "next_best"),
    [
        ("--hardware h200", "FP8", "Q4_K_M"),
        ("--hardware dgx-spark", "Q4_K_M", "UD-Q4_K_XL"),
        ("--hardware rtx-3060", "UD-IQ4_XS", "UD-Q3_K_XL"),
        ("--hardware rtx-3060 --ram 200", "Q4_K_M", "UD-Q4_K_XL"),  # FP8 would leave too little context
        ("--device cpu --ram 50", "UD-IQ3_XXS", "UD-Q2_K_XL"),
    ],
)
def test_the_best_quality_that_fits_is_chosen(planned, flags, best, next_best):
    lines = planned(flags)
    assert (lines["model"].split()[0], lines["next"].split()[0]) == (FILES[best].name, FILES[next_best].name)
    assert "best quality" in lines["why"]
    assert "an estimated" in lines["next"]
    assert "file" not in lines


def test_when_nothing_fits_the_fastest_is_chosen(planned):
    lines = planned("--hardware rtx-3060 --ram 28")
    assert "UD-Q2_K_XL" in lines["model"]
    assert "64K of context" in lines["model"]
    assert "higher quality" in lines["next"]
    assert "for disk reads" in lines["estimate"]


def test_only_files_that_can_run_with_the_flags_are_chosen(planned):
    lines = planned("--hardware rtx-3060 --draft auto")
    assert lines["model"].startswith("poolside/")
    assert "drafter" in lines
    assert "1024K" in planned("--hardware h200 -c 1M")["model"]
    assert "INT4" in planned("--hardware mi300x")["next"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--vram 2", "no file of this model can run here.*VRAM"), ("--vram 24 --revision v1", "one repository")],
)
def test_a_choice_that_cannot_be_made_is_refused(planned, flags, cause):
    with pytest.raises(TidegateError, match=cause):
        planned(flags)


@pytest.mark.parametrize(
    ("name", "contents", "ram", "best"),
    [
        ("UD-Q2_K_XL", FILES["UD-Q2_K_XL"], 120, "UD-Q2_K_XL"),
        ("Q4_K_M", JULY_Q4_K_M, 75, "Q4_K_M"),  # which fits, though today's file of that name would not
        ("UD-IQ4_XS", FILES["UD-IQ4_XS"], 58, "UD-IQ4_XS"),  # it just fails to fit
        ("FP8", FILES["FP8"], 50, "UD-IQ3_XXS"),  # it would crawl
    ],
)
def test_a_downloaded_file_is_kept_unless_it_is_far_slower(planned, downloaded, monkeypatch, name, contents, ram, best):
    downloaded[FILES[name].name] = Path("here")
    monkeypatch.setattr(choose_file, "read_model", lambda _: contents.imply_model())
    lines = planned(f"--device cpu --ram {ram}")
    assert lines["model"].startswith(FILES[best].name)
    assert ("already downloaded" in lines["why"]) == (name == best)
    assert "downloaded" not in planned("--hardware h200")["model"]


def test_llm_loads_the_choice(downloaded, tmp_path, monkeypatch):
    downloaded[FILES["Q4_K_M"].name] = tiny.write_laguna_gguf(tmp_path / "tiny.gguf")
    monkeypatch.setattr(resolve, "fetch_model", lambda name, *_: downloaded[name])
    with LLM("laguna", device="cpu", context=256, threads=1) as llm:
        assert len(llm.generate([[5, 6, 7]], max_tokens=2, ignore_eos=True)[0].tokens) == 2


def test_a_local_path_wins_over_a_short_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tiny.write_laguna(tmp_path / "laguna")
    assert resolve.resolve_model("laguna", Settings(Path(), device="cpu"), print) == folder


def test_every_node_gets_the_first_nodes_choice(monkeypatch):
    store = TCPStore("127.0.0.1", 0, is_master=True)
    torchrun = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}
    monkeypatch.setattr(resolve, "fetch_model", lambda name, *_: name)
    chosen = []
    for rank, free_gib in enumerate((50, 500)):
        for name, value in (torchrun | {"MASTER_PORT": store.port, "RANK": rank}).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(HostMemory, "available_bytes", lambda _, free_gib=free_gib: free_gib * GIB)
        chosen.append(resolve.resolve_model("laguna", Settings(Path(), device="cpu", data_parallel_size=2), print))
    assert chosen == [FILES["UD-IQ3_XXS"].name] * 2


@pytest.mark.parametrize(
    ("file", "vram", "ram", "context", "depth", "measured", "tolerance"),
    [
        (JULY_Q4_K_M, None, 120, 65536, 640, 278.2, 0.02),
        (JULY_Q4_K_M, None, 120, 135168, 131072, 172.8, 0.02),
        (JULY_Q4_K_M, 32, 120, 262144, 640, 94.7, 0.1),
        (JULY_Q4_K_M, 32, 120, 262144, 32768, 87.0, 0.1),
        (JULY_Q4_K_M, 24, 120, 131072, 640, 81.5, 0.1),
        (FILES["Q4_K_M"], None, 120, 65536, 640, 162.8, 0.1),
        (FILES["Q4_K_M"], 32, 56, 65536, 640, 26.4, 0.25),
    ],
)
def test_the_estimate_is_near_what_an_h100_measured(file, vram, ram, context, depth, measured, tolerance):
    settings = Settings(Path(), context=context, eight_bit=False)
    hardware = find_hardware(settings, HardwareOverrides("h100", vram, disk_bandwidth=100), ram * GIB)
    estimate = estimate_decode(plan_for(file.imply_model(), settings, hardware), hardware.speeds, depth)
    assert estimate.tokens_per_s == pytest.approx(measured, rel=tolerance)


@pytest.mark.parametrize("part", ["vram", "ram", "pcie", "disk"])
def test_each_bandwidth_counts_in_the_estimate(part):
    settings, rates = Settings(Path()), []
    for figures in ({}, {f"{part}_bandwidth": 1}):
        hardware = find_hardware(settings, HardwareOverrides("rtx-5080", **figures), 40 * GIB)
        offloaded = plan_for(JULY_Q4_K_M.imply_model(), settings, hardware)
        rates.append(estimate_decode(offloaded, hardware.speeds, 4096).tokens_per_s)
    assert rates[1] < 0.95 * rates[0]
