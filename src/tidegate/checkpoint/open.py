"""Opens a checkpoint: a GGUF file, any part of a split one, or a folder of safetensors. No weight is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tidegate.checkpoint.assemble import assemble
from tidegate.checkpoint.families import gguf_family, gguf_spec, json_family, json_spec
from tidegate.checkpoint.formats.fields import Fields, read_json
from tidegate.checkpoint.formats.gguf_file import read_gguf
from tidegate.checkpoint.formats.implied import ImpliedTensors
from tidegate.checkpoint.formats.safetensors_file import read_safetensors
from tidegate.checkpoint.formats.tensors import TensorTable
from tidegate.checkpoint.spec import refuse_contradictions
from tidegate.checkpoint.stored import StoredModel
from tidegate.checkpoint.text import TextAssets, folder_text, gguf_text
from tidegate.errors import TidegateError

__all__ = ["TextAssets", "explaining_os_errors", "imply_model", "read_config", "read_model", "read_text"]


def read_model(path: Path) -> StoredModel:
    with explaining_os_errors(path):
        if path.is_dir():
            return _json_model(read_config(path), lambda _: read_safetensors(path))
        return _gguf_model(path)


def imply_model(config_file: Path) -> StoredModel:
    """Returns the shapes and formats that a config.json declares, for planning. The weights need not be there."""
    with explaining_os_errors(config_file):
        return _json_model(read_json(config_file), ImpliedTensors)


def read_text(path: Path) -> TextAssets:
    with explaining_os_errors(path):
        if path.is_dir():
            return folder_text(path, read_config(path))
        metadata, _ = read_gguf(path)
        return gguf_text(metadata)


def _gguf_model(path: Path) -> StoredModel:
    metadata, tensors = read_gguf(path)
    names = gguf_family(metadata).gguf_names
    spec = gguf_spec(metadata, has_head=f"{names.head}.weight" in tensors)
    refuse_contradictions(spec.config, metadata.path)
    return assemble(spec, tensors, names)


def _json_model(config: Fields, tensors_of: Callable[[Fields], TensorTable]) -> StoredModel:
    spec = json_spec(config)
    refuse_contradictions(spec.config, config.path)
    tensors, names = tensors_of(config), json_family(config).safetensors_names
    return assemble(spec, tensors, names.wrapped() if tensors.is_wrapped() else names)


def read_config(folder: Path) -> Fields:
    if not (folder / "config.json").exists():
        gguf = min(folder.glob("*.gguf"), default=None)
        fix = f"name a GGUF file itself, such as {gguf}" if gguf else "name a GGUF file or a folder of safetensors"
        raise TidegateError(f"{folder} has no config.json; {fix}")
    return read_json(folder / "config.json")


@contextmanager
def explaining_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TidegateError(
            f"cannot read {error.filename or path} ({error.strerror}); check that it is there and readable"
        ) from error
