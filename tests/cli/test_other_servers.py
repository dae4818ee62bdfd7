"""The flags, variables and files of llama-server and `vllm serve`."""

import os
import shlex
import subprocess
import sys
import tomllib
from collections import Counter
from importlib.resources import files
from unittest import mock

import pytest

from tidegate.cli.commands import serve
from tidegate.cli.compat import sources
from tidegate.cli.compat.convert import CONVERTERS
from tidegate.cli.compat.rules import Arity, other_servers_flags
from tidegate.errors import TidegateError
from tidegate.kernels.layout import MAX_SEQUENCES, KvType

RULES = tomllib.loads(files("tidegate.cli.compat").joinpath("flags.toml").read_text())["rule"]


@pytest.fixture(autouse=True)
def clean_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "LLAMA_SYSTEM_CONFIG", tmp_path / "system.ini")
    with mock.patch.dict(os.environ, {"XDG_CONFIG_HOME": str(tmp_path)}, clear=True):
        yield


def given(line):
    """Parses a line that may start with variables, as a shell's does."""
    words = shlex.split(line)
    while words and words[0].partition("=")[0].isupper() and not words[0].startswith("-"):
        name, _, os.environ[name] = words.pop(0).partition("=")
    return serve.parse(words)


def keys(line):
    return set(serve.server_settings(given(line)).api_keys)


def test_each_rule_says_one_thing_and_each_name_has_one_rule():
    actions = {"as_is", "becomes", "choices", "convert", "not_needed", "refused"}
    assert all(len(actions & rule.keys()) == 1 for rule in RULES)
    assert {rule["convert"] for rule in RULES if "convert" in rule} == CONVERTERS.keys()
    words = Counter()
    for rule in RULES:
        entries = [entry.partition(" =")[0] for entry in (*rule.get("llama", ()), *rule.get("vllm", ()))]
        words.update({word.replace("[no-]", "") for entry in entries for word in entry.split()})
    assert {word for word, count in words.items() if count > 1} <= {"/", *(arity.value for arity in Arity)}


def test_every_flag_becomes_one_of_ours_or_is_explained():
    ours = {*serve._parser().arities, "--model", "--hf-file", "--served-model-name", "--config"}
    for name, flag in other_servers_flags().items():
        rule = flag.rule
        if rule.convert or rule.refused:
            continue
        for value in rule.choices or (["on", "off"][: 1 + bool(flag.negations)] if flag.arity is Arity.SWITCH else "1"):
            for argument in flag.translate(value):
                assert rule.not_needed or argument.partition("=")[0] in ours or argument.startswith("HF_"), name


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("m --served-model-name a b --seed 1", {"model_name": "a", "model_aliases": ["b"], "seed": 1}),
        ("m --alias a,b -a c", {"model_name": "a", "model_aliases": ["b", "c"]}),
        ("--served-model-name a m", {"model_name": "a"}),
        ("m --max-num-seqs 100000", {"max_sequences": MAX_SEQUENCES}),
        ("m --hf-token --yarn-beta-slow .5", {"rope_scaling": {"beta_slow": 0.5}}),
        ("m --enable-sleep-mode --sleep-idle-seconds 60", {"enable_sleep_mode": True, "sleep_idle_s": 60}),
        ("m -v", {"log_level": "debug"}),
        ("m -lv 2", {"log_level": "warning"}),
        ("VLLM_LOGGING_LEVEL=DEBUG m", {"log_level": "debug"}),
        ("m --no-webui", {"webui": False}),
        ("LLAMA_ARG_NO_UI=1 m", {"webui": False}),
        ("m --tensor-parallel 2 --gpu-memory-util 0.9 -O3 -cc.mode=3", {"tensor_parallel_size": 2}),
        ("""m --allowed-origins '["http://a", "http://b"]'""", {"allowed_origins": ["http://a", "http://b"]}),
        ("m --chat-template '{{ messages }}'", {"template": "{{ messages }}"}),
        (
            """m --reasoning-effort low --chat-template-kwargs '{"a": 1}' --default-chat-template-kwargs.b true""",
            {"template_arguments": {"reasoning_effort": "low", "a": 1, "b": True}},
        ),
        ("m --mirostat 0 --typical 1.0 --no-enable-lora --threads-http 2 -bs", {}),
        ("m --mamba-cache-mode align --checkpoint-every-n-tokens 4096 -cpent -1", {}),
        ("LLAMA_ARG_CTX_SIZE=512 LLAMA_ARG_N_PARALLEL=2 m", {"context": 512, "max_sequences": 2}),
        ("LLAMA_ARG_CTX_SIZE= LLAMA_ARG_RERANKING=false m", {}),
        # A flag outranks a variable, even one that would be refused.
        ("LLAMA_ARG_CTX_SIZE=512 m -c 0", {}),
        ("LLAMA_ARG_CTX_SIZE=512 m --context 64", {"context": 64}),
        ("LLAMA_ARG_CACHE_TYPE_K=q4_0 m --kv-cache-dtype fp8", {"kv_type": KvType.FP8}),
        ("LLAMA_ARG_ALIAS=a,b m --model-name c", {"model_name": "c"}),
        ("LLAMA_ARG_HF_REPO=a/b LLAMA_ARG_HF_FILE=c.gguf m", {}),
        ("LLAMA_ARG_SPEC_DRAFT_MODEL=d.gguf m --spec-type draft-dflash", {"draft": "d.gguf"}),
    ],
)
def test_a_launch_carries_over(line, meant):
    assert given(line) == {"model": "m"} | meant


def test_llama_server_names_a_model_in_its_own_ways():
    assert given("-hf a/b:Q8_0 -hff q4/c-00001-of-00002.gguf") == {"model": "a/b:q4/c", "port": 8080}
    assert given("LLAMA_ARG_MODEL=a.gguf") == {"model": "a.gguf", "port": 8080}
    assert given("LLAMA_ARG_PORT=9 -m b.gguf") == {"model": "b.gguf", "port": 9}


def test_every_variable_that_is_set_is_named(capsys):
    given("LLAMA_ARG_TOP_K=3 LLAMA_ARG_TOP_P=1 LLAMA_ARG_UBATCH=8 LLAMA_ARG_CTX=4 m --top-p 0.5")
    said = capsys.readouterr().err
    assert "Also read: LLAMA_ARG_TOP_K." in said
    assert "LLAMA_ARG_TOP_P (a flag outranks it)" in said
    assert "LLAMA_ARG_UBATCH (prompts are cut" in said
    assert "LLAMA_ARG_CTX (neither llama-server nor vLLM reads it)" in said


def test_the_hubs_flags_reach_its_library_even_if_that_is_imported_first():
    script = """from tidegate.cli.commands import plan
from huggingface_hub import constants, get_token
plan.serve.parse("m --offline --download-dir /models --hf-token secret".split())
print(constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE, get_token())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "/models", "secret"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("m --ssl-ca-certs ca.pem", "reverse proxy"),
        ("m --ssl-cert-reqs 2", "use 0, or leave it out"),
        ("m --middleware auth.check", "no plug-in"),
        ("m --uds /run/socket", "one TCP port"),
        ("m --host /run/a.sock", "one TCP address"),
        ("m --cors-origins localhost", "name each origin"),
        ("m --dry-multiplier 0.8", "sampler is not supported"),
        ("m --grammar-file a.gbnf", "send it with each request"),
        ("LLAMA_ARG_API_PREFIX=/llm m", "LLAMA_ARG_API_PREFIX cannot be honoured"),
        ("LLAMA_ARG_JINJA=perhaps m", "true or false"),
        ("-hff a.gguf", "name the repository"),
        ("m --max-num 4", "unknown flag"),
        ("m --ssl-key-file key.pem", "without its certificate"),
        ("m --ssl-certfile absent.pem", "cannot read the TLS certificate absent.pem"),
        ("m --ssl-certfile /dev/null", "PEM format"),
        ("m --log-file absent/log", "cannot write the log file"),
    ],
)
def test_what_would_protect_the_server_or_change_its_answers_is_never_skipped(line, said):
    with pytest.raises(TidegateError, match=said):
        given(line)
        serve.main(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("m --api-key a,b", {"a,b"}),
        ("--api-key a,b m", {"a,b"}),
        ("--model owner/repo --api-key a,b", {"a,b"}),
        ("m --api-key a b c --seed 1", {"a", "b", "c"}),
        ("-m m.gguf --api-key a,b", {"a", "b", "a,b"}),
        ("LLAMA_ARG_MODEL=m.gguf --api-key a,b", {"a", "b", "a,b"}),
        ("LLAMA_ARG_MODEL=m.gguf m --api-key a,b", {"a,b"}),
        ("""LLAMA_API_KEY='a,"b,c"' m""", {"a", "b,c"}),
        ("VLLM_API_KEY=a,b m", {"a,b"}),
        ("VLLM_API_KEY=a m --api-key b", {"b"}),
        ("VLLM_API_KEY=a TIDEGATE_API_KEY=b m", {"b"}),
    ],
)
def test_keys_are_split_only_where_their_server_splits_them(line, meant):
    assert keys(line) == meant


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_may_be_saved_on_any_system(tmp_path, encoding):
    (tmp_path / "keys").write_text("# the desk\na,b \n\nc", encoding, newline="\r\n")
    (tmp_path / "c.yaml").write_text("model: m\napi-key: 0123\n", encoding, newline="\r\n")
    assert keys("--config c.yaml") == {"0123"}
    assert keys("LLAMA_ARG_API_KEY_FILE=keys m") == {"a,b", "c"}


@pytest.mark.parametrize("line", ["m --api-key-file absent", "m --api-key-file /dev/null", "LLAMA_ARG_API_KEY_FILE= m"])
def test_a_key_file_without_keys_does_not_leave_the_server_open(line):
    with pytest.raises(TidegateError, match="key file"):
        keys(line)


def test_vllms_config_file_ranks_between_the_line_and_the_environment(tmp_path):
    (tmp_path / "c.yaml").write_text("""
        model: owner/repo
        port: 1
        max_model_len: 4096
        served-model-name: [a, b]
        enforce-eager: true
        trust-remote-code: false
        revision:
        speculative-config:
          method: ngram
    """)
    rest = {"context": 4096, "model_name": "a", "model_aliases": ["b"], "graphs": False, "draft": "lookup"}
    assert given("LLAMA_ARG_CTX_SIZE=64 --config c.yaml") == {"model": "owner/repo", "port": 1} | rest
    assert given("m --port 2 --config c.yaml") == {"model": "m", "port": 2} | rest


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "holds no flags"),
        ("port: 1\napi-key: 'secret", "line 2, is not valid YAML"),
        ("prot: 1", r"c\.yaml, unknown flag --prot"),
        ("api-key: #secret", "--api-key is empty"),
        ("api-key: {secret}", "put it in quotes"),
        ("config: c.yaml", "given twice"),
    ],
)
def test_a_mistake_in_the_config_file_is_named_without_its_secrets(tmp_path, text, said):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(TidegateError, match=said) as raised:
        given("m --config c.yaml")
    assert "secret" not in str(raised.value)


def test_llama_cpps_config_files_apply_only_to_its_lines(tmp_path):
    (tmp_path / "system.ini").write_text("[*]\nc = 64\nC = ff\ntop-k = 3\ninteractive = true\n")
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("api-key = a\nLLAMA_ARG_TOP_K = 4 ; a comment\n")
    assert given("-m m.gguf") == {"model": "m.gguf", "port": 8080, "context": 64, "top_k": 4, "api_keys": ["a"]}
    assert given("m.gguf") == {"model": "m.gguf"}
