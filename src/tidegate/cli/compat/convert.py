"""Converts the values of other servers' flags to our arguments, where `flags.toml` cannot say how in a line.

A converter raises `ValueError`, with the reason, for a value that cannot be honoured.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tidegate.kernels.layout import MAX_DRAFTS, MAX_SEQUENCES


@dataclass(frozen=True)
class NotNeeded:
    """Stands in place of our arguments for a flag, or a part of its value, that the server can do without."""

    reason: str


Arguments = list[str | NotNeeded]
Converter = Callable[[str], Arguments]
CONVERTERS: dict[str, Converter] = {}

_CHOOSING_GPUS = (
    "the model is split evenly over the GPUs; choose them with CUDA_VISIBLE_DEVICES, and give --tensor-parallel-size"
)
_LLAMA_LOG_LEVELS = ("error", "error", "warning", "info", "info", "debug")


def converter(function: Converter) -> Converter:
    CONVERTERS[function.__name__] = function
    return function


# The model


@converter
def aliases(value: str) -> Arguments:
    return [f"--served-model-name={name.strip()}" for name in value.split(",") if name.strip()]


@converter
def rope_scaling(value: str) -> Arguments:
    """This flag's value is a word in llama-server, and a JSON object in vLLM."""
    if value.lstrip().startswith("{"):
        return [f"--rope-scaling={value}"]
    if value != "yarn":
        raise ValueError("use yarn, or a JSON object of its settings")
    return _yarn({"rope_type": value})


@converter
def rope_frequency_scale(value: str) -> Arguments:
    return _yarn({"factor": 1 / float(value)})


@converter
def override_kv(value: str) -> Arguments:
    if not (match := re.fullmatch(r"\w+\.context_length=int:(\d+)", value)):
        raise ValueError("only context_length can be overridden; for YaRN, use --rope-scale")
    return _yarn({"max_position_embeddings": int(match[1])})


@converter
def hf_overrides(value: str) -> Arguments:
    changes, overrides = {}, _object(json.loads(value))
    text_config = _object(overrides.pop("text_config", {}))  # where a multimodal model has these keys
    for key, setting in (overrides | text_config).items():
        if key == "max_position_embeddings":
            changes[key] = setting
        elif key in ("rope_parameters", "rope_scaling"):
            section = dict(_object(setting))
            if _object(section.pop("sliding_attention", {})).get("rope_type", "default") != "default":
                raise ValueError("YaRN is never applied to sliding-window layers; leave sliding_attention out")
            changes |= _object(section.pop("full_attention", {})) | section
        else:
            raise ValueError(f"only rope_parameters and max_position_embeddings can be overridden; leave {key} out")
    return _yarn(changes)


def _yarn(changes: Mapping[str, object]) -> Arguments:
    return [f"--rope-scaling={json.dumps(changes)}"]


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("give a JSON object")
    return value


# Memory and GPUs


@converter
def fit_target(value: str) -> Arguments:
    """llama-server takes a margin for each GPU. Ours all have the same one, so it is the largest."""
    return [f"--fit-target={max(map(int, re.split('[,/]', value)))}"]


@converter
def cache_ram_gib(value: str) -> Arguments:
    return [f"--cache-ram={round(float(value) * 1024)}"]


@converter
def gpu_layers(value: str) -> Arguments:
    if value == "0":
        return ["--device=cpu"]
    return [NotNeeded("the GPU caches whichever experts are in use, so nothing is placed by hand")]


@converter
def device(value: str) -> Arguments:
    if not value.startswith(("CUDA", "ROCm")):
        return [f"--device={'cpu' if value == 'none' else value}"]
    numbers = [int(name[len("CUDA") :]) for name in value.split(",")]
    if numbers != list(range(len(numbers))):
        raise ValueError(_CHOOSING_GPUS)
    return ["--device=cuda", *([f"--tensor-parallel-size={len(numbers)}"] if len(numbers) > 1 else [])]


@converter
def tensor_split(value: str) -> Arguments:
    shares = [float(share) for share in re.split("[,/]", value)]
    used = [share for share in shares if share]
    if len(set(used)) != 1 or shares[: len(used)] != used:
        raise ValueError(_CHOOSING_GPUS)
    return [f"--tensor-parallel-size={len(used)}"]


@converter
def split_mode(value: str) -> Arguments:
    if value not in ("layer", "row", "tensor"):
        raise ValueError("use none or layer or row or tensor")
    return [NotNeeded("the GPUs that -ts or -dev counts share every layer")]


@converter
def sequences(value: str) -> Arguments:
    if int(value) > MAX_SEQUENCES:
        reason = f"at most {MAX_SEQUENCES} requests run at once, and the others wait"
        return [f"--max-sequences={MAX_SEQUENCES}", NotNeeded(reason)]
    return [f"--max-sequences={value}"]


# Speculative decoding


@converter
def speculative_config(value: str) -> Arguments:
    converters = {"model": draft_model, "method": draft_methods, "num_speculative_tokens": draft_tokens}
    arguments: Arguments = []
    for name, setting in _object(json.loads(value)).items():
        if setting is None:
            continue
        if convert := converters.get(name.replace("-", "_")):
            arguments += convert(str(setting))
        elif name == "revision":
            raise ValueError("fetch the drafter with hf download --revision, and give its folder to --draft")
        elif setting == "synthetic":
            raise ValueError("drafts are always verified, so their acceptance cannot be simulated")
        else:
            arguments.append(NotNeeded(f"its {name}: the length of a draft is measured as the drafter runs"))
    return arguments


@converter
def draft(value: str) -> Arguments:
    """This flag's value is a number of tokens in llama-server, and a draft model here."""
    return draft_tokens(value) if value.isdecimal() else [f"--draft={value}"]


@converter
def draft_model(value: str) -> Arguments:
    return [f"--draft={'lookup' if value in ('ngram', '[ngram]') else value}"]


@converter
def draft_tokens(value: str) -> Arguments:
    if int(value) < 1:
        raise ValueError("to draft nothing, leave out the drafter and this flag")
    if int(value) > MAX_DRAFTS:
        return [NotNeeded(f"a step verifies at most {MAX_DRAFTS} drafts")]
    return [f"--draft-tokens={value}"]


@converter
def draft_methods(value: str) -> Arguments:
    drafters: Arguments = []
    for method in value.split(","):
        if method in ("dflash", "draft-dflash"):
            drafters.append("--draft=auto")
        elif method.startswith("ngram"):
            drafters.append("--draft=lookup")
        elif method != "none":
            raise ValueError("the drafters are DFlash and n-gram lookup; use dflash or ngram")
    return drafters


# Requests


@converter
def generation_config(value: str) -> Arguments:
    penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    known = ("temperature", "top_k", "top_p", "min_p", "max_tokens", "seed", *penalties)
    overrides = {key.replace("max_new", "max"): setting for key, setting in _object(json.loads(value)).items()}
    if unknown := overrides.keys() - known:
        raise ValueError(f"{min(unknown)} cannot be overridden; use {', '.join(known)}")
    return [f"--{key.replace('_', '-')}={setting}" for key, setting in overrides.items()]


@converter
def reasoning_effort(value: str) -> Arguments:
    return [f"--chat-template-kwargs={json.dumps({'reasoning_effort': value})}"]


@converter
def preserve_reasoning(value: str) -> Arguments:
    """Sets every variable that llama-server sets, because each family's template reads a different one."""
    variables = dict.fromkeys(("preserve_reasoning", "preserve_thinking"), value == "on")
    variables |= dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), value != "on")
    return [f"--chat-template-kwargs={json.dumps(variables)}"]


# The server


@converter
def host(value: str) -> Arguments:
    if "," in value or value.endswith(".sock"):
        raise ValueError("the server listens on one TCP address; put a reverse proxy in front for others")
    return [f"--host={value}"]


@converter
def origins(value: str) -> Arguments:
    """This flag's value is a JSON list in vLLM. llama-server has the word localhost for every local port."""
    if value == "localhost":
        raise ValueError("name each origin with its port, as in http://localhost:3000")
    return [f"--allowed-origins={','.join(map(str, json.loads(value))) if value.startswith('[') else value}"]


@converter
def log_level(value: str) -> Arguments:
    """This flag's value is a number in llama-server, and the name of a Python logging level in vLLM."""
    if value.isdecimal():
        return [f"--log-level={_LLAMA_LOG_LEVELS[min(int(value), len(_LLAMA_LOG_LEVELS) - 1)]}"]
    return [f"--log-level={value.lower().replace('critical', 'error')}"]
