"""`tidegate plan` for several GPUs, and the commands that it prints for other servers."""

import json
import re
import shlex
import subprocess

import pytest

from tests.support import laguna_s
from tests.support.refusals import refused
from tidegate.checkpoint.open import imply_model
from tidegate.cli.commands import plan, serve

PARSERS = "--enable-auto-tool-choice --tool-call-parser poolside_v1 --reasoning-parser poolside_v1"
DFLASH = json.dumps(
    {"model": "poolside/Laguna-S-2.1-DFlash", "num_speculative_tokens": 15, "method": "dflash"}, separators=(",", ":")
)
EIGHT_GPUS = "poolside/Laguna-S-2.1 --trust-remote-code --tensor-parallel-size 8"
RECIPE = [
    f"{EIGHT_GPUS} {PARSERS}",
    f"{EIGHT_GPUS} --max-model-len 262144 {PARSERS}",
    f"{EIGHT_GPUS} --max-model-len 16384 {PARSERS} --speculative-config '{DFLASH}' --moe-backend triton",
    f"poolside/Laguna-S-2.1-INT4 --trust-remote-code --max-model-len 262144 {PARSERS}",
]


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    return laguna_s.write_config(tmp_path_factory.mktemp("bf16"), None)


@pytest.fixture
def printed(capsys):
    def printed(line):
        assert plan.main(shlex.split(line)) == 0
        return capsys.readouterr().out

    return printed


@pytest.fixture
def emitted(printed):
    """The words that a shell makes of the command."""

    def emitted(line):
        script = f"printf '%s\\0' {printed(line)}"
        return subprocess.check_output(["/bin/sh", "-c", script], env={"HOME": "/h"}, text=True).split("\0")[:-1]

    return emitted


def figure(pattern, report):
    return float(re.search(pattern, report)[1].replace(",", ""))


@pytest.mark.parametrize("line", RECIPE[:3])
def test_the_recipes_lines_for_eight_gpus_are_planned(bf16, printed, monkeypatch, line):
    asked = []
    monkeypatch.setattr(plan, "read_headers", lambda *names: asked.append(names) or imply_model(bf16))
    report = printed(f"{line} --hardware h200 --host 0.0.0.0")
    drafter, revision = "poolside/Laguna-S-2.1-DFlash" if "dflash" in line else None, None
    assert asked == [("poolside/Laguna-S-2.1", drafter, revision)]
    assert "1 replica of 8" in report
    assert f"experts  {47 * 256 * 3 * 3072 * 1024 * 2 / 8 / 2**30:.1f} GiB: all resident" in report
    assert f"sends    {96 * 3072 * 4 * 2 * 7 / 8 / 1e6:.2f} MB per token, in 96 collectives" in report


def test_expert_parallel_reads_no_more_than_tensor_parallel(bf16, printed):
    splits = "-tp 8", "-tp 8 -ep", "-dp 8 -ep", "-dp 8"
    tp, tp_ep, dp_ep, dp = (printed(f"{bf16} --hardware h200 {split}") for split in splits)
    reads = [figure(r"reads +([\d.]+)", report) for report in (tp, tp_ep, dp_ep, dp)]
    assert reads[0] == reads[1]
    assert reads[3] - reads[2] == pytest.approx(470 * 3 * 3072 * 1024 * 2 * 7 / 8 / 1e9, abs=0.01)
    assert "in 141 collectives" in dp_ep
    assert "sends" not in dp
    assert figure(r"prefill +at most ([\d,]+) tok/s, set by the GPU interconnect", tp) == round(450e9 / 2064384)


def test_a_desktops_ranks_share_its_memory_and_a_servers_have_their_own(bf16, printed):
    def host_gib(flags):
        return figure(r"([\d.]+) GiB of RAM free", printed(f"{bf16} -c 4K {flags}"))

    assert host_gib("--hardware rtx-pro-6000 -tp 4") == pytest.approx(122 / 4, abs=1)
    assert host_gib("--hardware h200 -tp 4") == pytest.approx(240, abs=1)
    assert "on 2 nodes" in printed(f"{bf16} --hardware h200 -tp 8 -dp 2")


def test_an_amd_gpu_is_planned_within_its_limits(bf16, printed, tmp_path):
    with refused("keeps all its experts"):
        printed(f"{bf16} --hardware mi300x")
    with refused("no kernel for NVFP4"):
        printed(f"{laguna_s.write_config(tmp_path, laguna_s.NVFP4)} --hardware mi300x")
    line = f"{bf16} --hardware mi325x --rope-scale 128"
    longest = int(figure(r"-c can be up to ([\d,]+)", printed(line)))
    assert "all resident" in printed(f"{line} -c {longest}")
    with refused("lower -c"):
        printed(f"{line} -c {longest + 4096}")


@pytest.mark.parametrize("line", RECIPE)
def test_each_of_the_recipes_lines_is_emitted_as_it_was_given(emitted, line):
    assert emitted(f"{line} --hardware h200 --emit vllm") == ["vllm", "serve", *shlex.split(line)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("h200 --variant default --strategy single_node_tp", RECIPE[0]),
        ("h200 --strategy tp -c 16K --features tool_calling,reasoning,spec_decoding", RECIPE[2]),
        ("gb200 --strategy tep --features ''", f"{EIGHT_GPUS[:-1]}4 --enable-expert-parallel"),
        ("b200 --variant nvfp4 --features ''", "poolside/Laguna-S-2.1-NVFP4 --trust-remote-code"),
        (
            "h100 --strategy dep -tp 4 --features ''",
            "poolside/Laguna-S-2.1 --trust-remote-code --data-parallel-size 4 --enable-expert-parallel",
        ),
    ],
)
def test_the_recipes_terms_choose_the_flags(emitted, flags, expected):
    assert emitted(f"--emit vllm --hardware {flags}")[2:] == shlex.split(expected)


def test_fp8_brings_its_environment_its_drafter_and_a_second_h200(emitted):
    words = emitted("--emit vllm --hardware h200 --variant fp8 --draft auto")
    assert words[0] == "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER=0"
    given = serve.parse(words[3:])
    assert (given["tensor_parallel_size"], given["draft"]) == (2, "poolside/Laguna-S-2.1-DFlash-FP8")
    on_amd = emitted("--emit docker --hardware mi325x --variant fp8")
    assert on_amd[on_amd.index("VLLM_ROCM_USE_AITER_MOE=0") - 1] == "-e"
    assert "--device=/dev/kfd" in on_amd
    assert "VLLM_ROCM_USE_AITER_MOE=0" not in emitted("--emit vllm --hardware mi325x")


def test_names_stay_text_and_local_folders_are_mounted(emitted):
    name = "/models/a b'$(echo no);\n`c`"
    quoted = shlex.quote(name)
    words = emitted(f"{quoted} --variant int4 --draft {quoted} --model-name {quoted} --hardware b200 --emit docker")
    assert words[:4] == ["docker", "run", "--gpus", "all"]
    assert {f"{name}:{name}:ro", "/h/.cache/huggingface:/root/.cache/huggingface"} <= set(words)
    given = serve.parse(words[words.index("vllm/vllm-openai:latest") + 1 :])
    assert given["model"] == given["draft"] == given["model_name"] == name


def test_llama_servers_command_means_what_was_asked(emitted):
    line = "-m 'my models/m.gguf' -c 8K --kv-cache-dtype bf16 -tp 2 --temp 0.7 --draft-tokens 7"
    program, *words = emitted(f"{line} --features spec_decoding --hardware rtx-5090 --emit llama.cpp")
    added = {"draft": "my models/laguna-s-2.1-DFlash-BF16.gguf", "device": "cuda", "fit_target_mib": 2048}
    assert (program, serve.parse(words)) == ("llama-server", serve.parse(shlex.split(line)) | added)


def test_what_is_not_carried_over_is_named(capsys):
    plan.main(shlex.split("--emit vllm --hardware h200 --api-key secret"))
    said = capsys.readouterr()
    assert "Not carried over: api keys." in said.err
    assert "secret" not in said.out + said.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("vllm", "add --hardware"),
        ("vllm --hardware h200 --variant nvfp4", "only on Blackwell"),
        ("vllm --hardware h100 -tp 2", "use -tp 4"),
        ("vllm --hardware h200 -dp 8", "use -tp 2"),
        ("vllm --hardware gb200 -tp 8", "no node of 8"),
        ("vllm --hardware rtx-4090", "needs 282 GB"),
        ("vllm --hardware dgx-spark --variant nvfp4 --strategy tep", "one GPU"),
        ("vllm --hardware h200 --kv-cache-dtype int8", "no int8 KV"),
        ("vllm --hardware h200 --features vision", "no feature 'vision'"),
        ("vllm --hardware h200 owner/other", "add --variant"),
        ("vllm --hardware h200 qwen3.6-35b-a3b", "only Laguna S 2.1"),
        ("vllm --hardware h200 poolside/Laguna-S-2.1-FP8 --variant int4", "the fp8 release"),
        ("llama.cpp --hardware h200 --variant fp8", "GGUF alone"),
        ("llama.cpp --hardware h200 --strategy dep", "neither replicas"),
    ],
)
def test_what_a_recipe_rules_out_is_refused(printed, flags, cause):
    with refused(cause):
        printed(f"--emit {flags}")
