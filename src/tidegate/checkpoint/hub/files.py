"""Chooses which of a repository's files make up a checkpoint."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from tidegate.checkpoint.formats.fields import read_json
from tidegate.checkpoint.formats.gguf_file import PART_SUFFIX
from tidegate.checkpoint.formats.safetensors_file import INDEX, UNSHARDED
from tidegate.errors import TidegateError

DRAFTER_GGUF = re.compile(r"dflash.*\.gguf$", re.IGNORECASE)
VISION_GGUF = re.compile(r"mmproj[^/]*$", re.IGNORECASE)  # llama.cpp keeps a vision tower in a file of its own.
# Beside an index, shards may have any name, such as Qwen's `layers-0`. These two prefixes mark another copy or a LoRA.
SHARD = re.compile(r"(?!consolidated|adapter)[^/]+\.safetensors")
CONFIG, TOKENIZER = "config.json", "tokenizer.json"
SIDE_FILES = (INDEX, CONFIG, "generation_config.json", TOKENIZER, "tokenizer_config.json", "chat_template.jinja")


def choose_model(repo: str, tag: str | None, files: list[str]) -> list[str]:
    shards = [file for file in files if SHARD.fullmatch(file) and (INDEX in files or file.startswith("model"))]
    if shards and tag is None:
        return shards + [file for file in SIDE_FILES if file in files]
    ggufs: dict[str, list[str]] = defaultdict(list)
    for file in sorted(files):
        if file.endswith(".gguf") and not VISION_GGUF.search(file):
            ggufs[PART_SUFFIX.sub("", file).removesuffix(".gguf")].append(file)
    if not ggufs:
        fix = f"name it without :{tag}" if shards else "name a repository that has GGUF or safetensors weights"
        raise TidegateError(f"found no GGUF file in {repo}; {fix}")
    stems = [stem for stem in ggufs if tag is None or re.search(rf"(^|[-_./]){re.escape(tag)}$", stem, re.IGNORECASE)]
    if len(stems) != 1:
        cause = f"{len(stems)} GGUF models" + (f" that end in {tag}" if tag else "")
        choices = ", ".join(PurePosixPath(stem).name for stem in stems or ggufs)
        raise TidegateError(f"found {cause} in {repo}; after a colon, give one of these names or its end: {choices}")
    return ggufs[stems[0]]


def choose_drafter(repo: str, tag: str | None, files: list[str]) -> list[str]:
    """Returns a drafter's files. It skips the model's weights, which may be in the same repository."""
    weights = [file for file in files if file == UNSHARDED or DRAFTER_GGUF.search(file)]
    if not weights:
        raise TidegateError(f"found no DFlash drafter in {repo}; name one with --draft, or use --draft lookup")
    return choose_model(repo, tag, weights + [file for file in files if file == CONFIG])


def checkpoint_path(folder: Path, chosen: list[str]) -> Path:
    """A GGUF is named by its first part, and safetensors by their folder."""
    return folder / chosen[0] if chosen[0].endswith(".gguf") else folder


def whole_checkpoint(folder: Path, repo: str, tag: str | None, is_drafter: bool) -> Path | None:
    """Returns the checkpoint in `folder`, or None if one of its files is missing, as after an interrupted download."""
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    try:
        if is_drafter:
            chosen = choose_drafter(repo, tag, files)
        else:
            chosen = choose_model(repo, tag, [file for file in files if not DRAFTER_GGUF.search(file)])
        if chosen[0].endswith(".gguf"):
            suffix = PART_SUFFIX.search(chosen[0])
            is_whole = suffix is None or len(chosen) == int(suffix[0].removesuffix(".gguf").rpartition("-")[2])
        else:
            shards = read_json(folder / INDEX).get("weight_map", dict).values() if INDEX in files else [UNSHARDED]
            is_whole = {CONFIG, *map(str, shards), *([] if is_drafter else [TOKENIZER])} <= set(files)
    except TidegateError:
        return None
    return checkpoint_path(folder, chosen) if is_whole else None
