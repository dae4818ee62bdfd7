"""Finds a model's DFlash drafter, checks that the two fit, and opens it. No weight is read."""

from dataclasses import replace
from pathlib import Path

from tidegate.checkpoint.assemble import assemble_drafter
from tidegate.checkpoint.config import ModelConfig
from tidegate.checkpoint.families import laguna_dflash
from tidegate.checkpoint.formats.fields import read_json, read_optional_json
from tidegate.checkpoint.formats.gguf_file import read_gguf
from tidegate.checkpoint.formats.implied import ImpliedTensors
from tidegate.checkpoint.formats.safetensors_file import read_safetensors
from tidegate.checkpoint.hub.cache import commit_of, repository_of
from tidegate.checkpoint.hub.download import downloaded
from tidegate.checkpoint.hub.files import DRAFTER_GGUF
from tidegate.checkpoint.hub.locate import Remote, find
from tidegate.checkpoint.open import explaining_os_errors, read_config
from tidegate.checkpoint.spec import DrafterSpec, refuse_contradictions
from tidegate.checkpoint.stored import StoredModel
from tidegate.errors import TidegateError

AUTO = "auto"
HOW_TO_NAME_ONE = (
    "give --draft the path or the Hugging Face name of this release's DFlash drafter, or use --draft lookup"
)


def locate_drafter(name: str, model: Path) -> Path:
    refuse_config_alone(name)
    return downloaded(find_drafter(name, model))


def refuse_config_alone(name: str) -> None:
    if name.endswith(".json"):
        raise TidegateError(f"{name} holds no weights; give --draft the folder that it is in")


def find_drafter(name: str, model: Path) -> Path | Remote:
    """`name` is a path, a name on Hugging Face, or `auto` for the one that goes with the checkpoint at `model`."""
    if name != AUTO:
        return find(name, is_drafter=True)
    repository = repository_of(model)
    own = _own_drafter(model, repository)
    # A drafter is trained for one release, so one in the model's repository comes from the model's commit.
    return find(own, commit_of(model) if own == repository else None, is_drafter=True)


def _own_drafter(model: Path, repository: str | None) -> str:
    """Returns the name of a model's drafter. A folder states it, and a GGUF has it alongside or in its repository."""
    if model.is_dir():
        with explaining_os_errors(model):
            speculation = read_optional_json(model / "generation_config.json").section("speculative_config")
        if "model" not in speculation:
            raise TidegateError(f"{repository or model} names no drafter in generation_config.json; {HOW_TO_NAME_ONE}")
        speculation.only("method", "dflash")
        return speculation.get("model", str)
    beside = [path for path in model.parent.iterdir() if DRAFTER_GGUF.search(path.name)]
    if len(beside) == 1:
        return str(beside[0])
    if repository is None:
        raise TidegateError(f"found {len(beside)} DFlash GGUF files beside {model}; {HOW_TO_NAME_ONE}")
    return repository


def refuse_hybrid_target(model: StoredModel) -> None:
    if model.config.is_hybrid:
        raise TidegateError("a model with gated delta net layers cannot use a DFlash drafter; use --draft lookup")


def with_drafter(model: StoredModel, path: Path) -> StoredModel:
    """`path` is a folder of safetensors, a GGUF file, or, for planning alone, a config.json."""
    refuse_hybrid_target(model)
    with explaining_os_errors(path):
        if path.is_dir():
            spec = laguna_dflash.json_drafter(read_config(path))
            tensors, names = read_safetensors(path), laguna_dflash.SAFETENSORS_NAMES
        elif path.suffix == ".json":
            config = read_json(path)
            spec = laguna_dflash.json_drafter(config)
            tensors, names = ImpliedTensors(config), laguna_dflash.SAFETENSORS_NAMES
        else:
            metadata, tensors = read_gguf(path)
            spec, names = laguna_dflash.gguf_drafter(metadata, model.config.vocab), laguna_dflash.GGUF_NAMES
    _refuse_mismatch(spec, model.config, path)
    refuse_contradictions(spec.body.config, path)
    return replace(model, drafter=assemble_drafter(spec, tensors, names))


def _refuse_mismatch(drafter: DrafterSpec, target: ModelConfig, path: Path) -> None:
    """A drafter uses the target's embedding, output head and KV pages, so its sizes must be the target's."""

    def refuse(cause: str) -> TidegateError:
        return TidegateError(f"{path} is the drafter of another model: {cause}; {HOW_TO_NAME_ONE}")

    own, depth = drafter.body.config, len(target.layers)
    for what, drafters, targets in (
        ("hidden width", own.hidden, target.hidden),
        ("vocabulary size", own.vocab, target.vocab),
        ("number of KV heads", own.kv_heads, target.kv_heads),
        ("head size", own.head_dim, target.head_dim),
        ("window", own.window, target.window or "unlimited"),
        ("number of target layers", drafter.target_depth or depth, depth),
    ):
        if drafters != targets:
            raise refuse(f"its {what} is {drafters}, and the model's is {targets}")
    if drafter.target_layers[-1] >= depth:
        raise refuse(f"it reads layer {drafter.target_layers[-1]}, and the model's last is {depth - 1}")
