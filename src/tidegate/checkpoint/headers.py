"""Opens a model and its drafter for planning. Of files on Hugging Face, it fetches only the headers."""

from pathlib import Path

from tidegate.checkpoint.drafter import find_drafter, refuse_hybrid_target, with_drafter
from tidegate.checkpoint.hub.headers import copy_headers, scratch_cache
from tidegate.checkpoint.hub.locate import find
from tidegate.checkpoint.open import imply_model, read_model
from tidegate.checkpoint.stored import StoredModel


def read_headers(name: str, drafter: str | None = None, revision: str | None = None) -> StoredModel:
    """Takes the names that `serve` takes, or a config.json for either. The result's weights cannot be read."""
    with scratch_cache() as scratch:
        path = _config_if_no_weights(copy_headers(find(name, revision), scratch))
        is_config = path.suffix == ".json"
        model = imply_model(path) if is_config else read_model(path)
        if drafter is None:
            return model
        refuse_hybrid_target(model)
        source = find_drafter(drafter, path.parent if is_config else path)
        return with_drafter(model, _config_if_no_weights(copy_headers(source, scratch, is_drafter=True)))


def _config_if_no_weights(path: Path) -> Path:
    has_only_config = (path / "config.json").exists() and not any(path.glob("*.safetensors"))
    return path / "config.json" if has_only_config else path
