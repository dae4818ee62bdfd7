"""`tidegate plan --emit` prints the command that runs Laguna S 2.1 on another server, following `recipes.toml`."""

import json
import shlex
import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from tidegate.checkpoint.hub.locate import HUB_NAME
from tidegate.checkpoint.transforms.shard import ParallelConfig
from tidegate.cli.flags import Parser
from tidegate.errors import TidegateError
from tidegate.kernels.layout import MAX_DRAFTS, KvType
from tidegate.planning.presets import Preset, presets

Table = dict[str, Any]
Words = list[str]  # These are the words on one line of a command.

STRATEGIES = ("tp", "tep", "dep")
MAX_DESKTOP_GPUS = 8


@dataclass(frozen=True)
class Command:
    lines: list[str]  # Each line is quoted for a shell.
    notes: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return " \\\n  ".join(self.lines)


@cache
def recipes() -> Table:
    return tomllib.loads(files("tidegate.cli.compat").joinpath("recipes.toml").read_text(encoding="utf-8"))


def add_flags(parser: Parser) -> None:
    add = parser.add_argument_group("another server's command for Laguna S 2.1, on --hardware").add_argument
    vllm = recipes()["vllm"]
    add("--emit", choices=["vllm", "docker", "llama.cpp"], help="print this server's command instead of the plan")
    add(
        "--variant",
        type=_variant,
        choices=vllm["variants"],
        help="the model's quantization (default: as MODEL's name says, or bf16)",
    )
    add(
        "--strategy",
        type=_strategy,
        choices=STRATEGIES,
        help="tensor (tp), tensor and expert (tep) or data and expert (dep) parallelism, on a node or on -tp GPUs",
    )
    add(
        "--features",
        type=_features,
        metavar="A,B",
        help=f"any of {', '.join(vllm['features'])} (default: {','.join(vllm['default_features'])})",
    )


def command_for(own: Table, given: Table) -> Command:
    """`own` holds the flags of `plan`, and `given` those of `serve`. Each flag that is used is popped from `rest`."""
    if "hardware" not in own:
        raise TidegateError(f"a command depends on the GPU; add --hardware with one of {', '.join(presets())}")
    implied = [("device", "cuda"), ("expert_parallel", False)]
    rest = {name: value for name, value in given.items() if (name, value) not in implied}
    if "spec_decoding" in own.get("features", ()):
        rest.setdefault("draft", "auto")
    command = (_llama_server if own["emit"] == "llama.cpp" else _vllm)(own, rest, presets()[own["hardware"]])
    if rest:
        command.notes.append(f"Not carried over: {', '.join(name.replace('_', ' ') for name in rest)}.")
    return command


def _vllm(own: Table, rest: Table, preset: Preset) -> Command:
    recipe, in_docker = recipes()["vllm"], own["emit"] == "docker"
    name = _variant_of(rest.get("model"), own.get("variant"))
    variant = recipe["variants"][name]
    if variant.get("family", preset.family) != preset.family:
        raise TidegateError(f"vLLM runs {name} only on {variant['family'].title()} GPUs; use --variant int4")
    split = _vllm_split(own.get("strategy"), rest, preset, variant["least_gb"])
    special = variant.get("on", {}).get(own["hardware"], {})
    environment = variant.get("environment", {}) | special.get("environment", {})

    model, draft, mounts = rest.pop("model", variant["model"]), rest.pop("draft", None), list[Words]()
    draft = variant["drafter"] if draft == "auto" else draft
    if in_docker:
        model, draft = _mounted(model, mounts), draft and _mounted(draft, mounts)
    address = rest.pop("host", None) if in_docker else None
    port = rest.get("port", recipe["port"])
    flags = [*recipe["always"], *_split_flags(split), *_carried(recipe, rest)]
    flags += [] if rest.pop("graphs", True) else [["--enforce-eager"]]
    for feature in own.get("features", recipe["default_features"]):
        flags += recipe["features"][feature]
    if draft:
        flags += _speculative_config(draft, rest.pop("draft_tokens", MAX_DRAFTS))

    variables = [f"{name}={value}" for name, value in environment.items()]
    if not in_docker:
        return Command([*variables, *map(shlex.join, [["vllm", "serve", model], *flags])])
    docker = recipe["docker"]["amd" if preset.family == "amd" else "nvidia"]
    host = f"[{address}]:" if ":" in (address or "") else f"{address}:" if address else ""
    options = [["-p", f"{host}{port}:{port}"], *mounts, *(["-e", variable] for variable in variables)]
    image = [special.get("image", docker["image"]), model]
    return Command([*docker["lines"], *map(shlex.join, [*options, image, *flags])])


def _variant_of(model: str | None, asked: str | None) -> str:
    if model is None:
        return asked or "bf16"
    named = {Path(variant["model"]).name.lower(): name for name, variant in recipes()["vllm"]["variants"].items()}
    if (name := named.get(Path(model).name.lower(), asked)) is None or _is_gguf(model):
        raise TidegateError(
            f"--emit knows only Laguna S 2.1, and {model!r} is not one of its safetensors releases; name one, or add "
            "--variant if it is a copy of one"
        )
    if asked not in (None, name):
        raise TidegateError(f"{model!r} is the {name} release; leave --variant out")
    return name


def _vllm_split(strategy: str | None, rest: Table, preset: Preset, least_gb: int) -> ParallelConfig:
    """With neither a size nor a strategy, it takes the fewest GPUs that hold the model."""
    most = preset.node_gpus or MAX_DESKTOP_GPUS
    sizes = [size for size in recipes()["vllm"]["tensor_sizes"] if size <= most]
    fewest = next((size for size in sizes if size * preset.nominal_gb >= least_gb), None)
    if fewest is None:
        raise TidegateError(
            f"vLLM needs {least_gb} GB for this variant, more than {most} x {preset.title}; use another"
        )
    split = _given_split(rest) or ParallelConfig((strategy and preset.node_gpus) or fewest)
    if strategy:
        split = (
            ParallelConfig(1, split.ranks, True)
            if strategy == "dep"
            else ParallelConfig(split.ranks, 1, strategy == "tep")
        )
    if split.is_expert_parallel and split.ranks == 1:
        raise TidegateError("expert parallelism needs more than one GPU; give -tp 2 or more, or use --strategy tp")
    if split.ranks not in sizes:
        raise TidegateError(f"the recipe has no node of {split.ranks} x {preset.title}; use one of {sizes} GPUs")
    if (holders := split.ranks if split.is_expert_parallel else split.tensor) < fewest:
        raise TidegateError(
            f"vLLM needs {least_gb} GB for this variant, and {holders} x {preset.title} have "
            f"{holders * preset.nominal_gb}; use -tp {fewest}, or a smaller --variant"
        )
    return split


def _given_split(rest: Table) -> ParallelConfig | None:
    if not rest.keys() & {"tensor_parallel_size", "data_parallel_size", "expert_parallel"}:
        return None
    sizes = rest.pop("tensor_parallel_size", 1), rest.pop("data_parallel_size", 1)
    return ParallelConfig(*sizes, rest.pop("expert_parallel", False))


def _split_flags(split: ParallelConfig) -> list[Words]:
    sizes = {"--tensor-parallel-size": split.tensor, "--data-parallel-size": split.data}
    flags = [[flag, str(size)] for flag, size in sizes.items() if size > 1]
    return [*flags, ["--enable-expert-parallel"]] if split.is_expert_parallel else flags


def _speculative_config(draft: str, tokens: int) -> list[Words]:
    if draft == "lookup":
        return [["--speculative-config", _text({"num_speculative_tokens": tokens, "method": "ngram"})]]
    config = _text({"model": draft, "num_speculative_tokens": tokens, "method": "dflash"})
    return [["--speculative-config", config], *recipes()["vllm"]["with_dflash"]]


def _mounted(name: str, mounts: list[Words]) -> str:
    """A container sees a local folder under its absolute path."""
    if name == "lookup" or (HUB_NAME.fullmatch(name) and not Path(name).exists()):
        return name
    if ":" in (path := str(Path(name).absolute())):
        raise TidegateError(f"Docker cannot mount {path!r}, which has a colon; rename it")
    mounts.append(["-v", f"{path}:{path}:ro"])
    return path


def _llama_server(own: Table, rest: Table, preset: Preset) -> Command:
    recipe, split = (
        recipes()["llama"],
        _given_split(rest) or ParallelConfig((own.get("strategy") and preset.node_gpus) or 1),
    )
    model = rest.pop("model", recipe["model"])
    if "variant" in own or not _is_gguf(model):
        raise TidegateError(f"llama.cpp reads GGUF alone; leave --variant out, and name a file or {recipe['model']}")
    if own.get("strategy", "tp") != "tp" or split.data > 1 or split.is_expert_parallel:
        raise TidegateError("llama.cpp has neither replicas nor expert parallelism; use -tp, or --emit vllm")
    devices = ",".join(f"{'ROCm' if preset.family == 'amd' else 'CUDA'}{index}" for index in range(split.tensor))
    rest |= recipe["defaults"] | rest
    lines = [["llama-server", "-m" if model.endswith(".gguf") else "-hf", model], ["--device", devices]]
    lines += [*recipe["always"], *_carried(recipe, rest)]
    command, draft = Command([*map(shlex.join, lines)]), rest.pop("draft", None)
    if draft == "lookup":
        command.lines.append("--spec-type ngram-simple")
    elif draft:
        if draft == "auto":
            draft = str(Path(model).with_name(recipe["drafter"])) if model.endswith(".gguf") else recipe["drafter"]
        command.lines.append(shlex.join(["-md" if draft.endswith(".gguf") else "-hfd", draft]))
        command.lines.append(f"--spec-type draft-dflash --spec-draft-n-max {rest.pop('draft_tokens', MAX_DRAFTS)}")
        command.notes.append(recipe["drafter_note"])
    return command


def _is_gguf(name: str) -> bool:
    return name.endswith(".gguf") or bool((match := HUB_NAME.fullmatch(name)) and match["tag"])


def _carried(recipe: Table, rest: Table) -> list[Words]:
    if "kv_type" in rest:
        if (kind := KvType(rest["kv_type"]).value) not in recipe["kv_types"]:
            raise TidegateError(f"that server has no {kind} KV cache; use {' or '.join(recipe['kv_types'])}")
        rest["kv_type"] = recipe["kv_types"][kind]
    values = {flags: _text(rest.pop(name)) for name, flags in recipe["flags"].items() if name in rest}
    return [[flag, value] for flags, value in values.items() for flag in flags.split()]


def _text(value: object) -> str:
    return json.dumps(value, separators=(",", ":")) if isinstance(value, dict) else str(value)


def _variant(text: str) -> str:
    """The recipe's own names are accepted too, here and for strategies."""
    return "bf16" if text == "default" else text.lower()


def _strategy(text: str) -> str:
    return text.removeprefix("single_node_")


def _features(text: str) -> list[str]:
    known = recipes()["vllm"]["features"]
    if unknown := set(filter(None, text.split(","))) - known.keys():
        raise TidegateError(f"there is no feature {min(unknown)!r}; choose among {', '.join(known)}")
    return [feature for feature in known if feature in text.split(",")]
