"""What a model family declares about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tidegate.checkpoint.formats.fields import Fields
from tidegate.checkpoint.formats.gguf_tokenizer import PreTokenizer
from tidegate.checkpoint.names import GGUF, TensorNames
from tidegate.checkpoint.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Family:
    """Everything that differs between one architecture's checkpoints and another's."""

    # A folder of safetensors.
    transformers_classes: Mapping[str, str]  # the entry of `architectures` in config.json, for each `model_type`
    read_json: Callable[[Fields], ModelSpec]  # takes the whole of config.json
    safetensors_names: TensorNames

    # A GGUF file.
    gguf_architecture: str  # `general.architecture`
    # This takes the keys under the architecture's prefix, the vocabulary size, and whether the file has an output head.
    read_gguf: Callable[[Fields, int, bool], ModelSpec]
    gguf_names: TensorNames = GGUF
    pre_tokenizer: PreTokenizer

    # Text.
    chat_formats: tuple[str, ...]  # names in `chat.formats`, among which the model's chat template decides
    stop_tokens: tuple[str, ...] = ()  # these end a reply even if the checkpoint does not list them
    sampling: Mapping[str, float] = field(default_factory=dict)  # for a checkpoint that states no sampling defaults
