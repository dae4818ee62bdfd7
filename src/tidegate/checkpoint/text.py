"""Reads a checkpoint's tokenizer, chat template, stop tokens and sampling defaults."""

from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from tidegate.checkpoint.families import PRE_TOKENIZERS, gguf_family, json_family
from tidegate.checkpoint.families.base import Family
from tidegate.checkpoint.formats.fields import Fields, read_optional_json
from tidegate.checkpoint.formats.gguf_file import PART_SUFFIX
from tidegate.checkpoint.formats.gguf_tokenizer import build_tokenizer
from tidegate.checkpoint.hub.cache import repository_of
from tidegate.errors import TidegateError

# These map the fields of `Sampling` to the keys of generation_config.json and of GGUF's `general.sampling`.
JSON_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
GGUF_SAMPLING = JSON_SAMPLING | {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


@dataclass(frozen=True)
class TextAssets:
    name: str
    tokenizer: Tokenizer  # With `add_special_tokens`, it adds BOS if the checkpoint asks for that.
    template: str | None  # Jinja source
    bos: str | None
    eos: str | None
    stop_tokens: frozenset[int]
    sampling: dict[str, float]  # keyword arguments for `engine.messages.Sampling`
    template_defaults: dict[str, object]  # default values of the template's variables, such as `enable_thinking`
    chat_formats: tuple[str, ...]  # the names of those in `chat.formats` that the model's family uses


def gguf_text(metadata: Fields) -> TextAssets:
    family, fields = gguf_family(metadata), metadata.under("tokenizer.ggml.")
    tokenizer = build_tokenizer(fields, PRE_TOKENIZERS)
    bos, eos = (_token_ids(fields, f"{role}_token_id", tokenizer) for role in ("bos", "eos"))
    stops = eos + _token_ids(fields, "eot_token_id", tokenizer) + _token_ids(fields, "eom_token_id", tokenizer)
    return TextAssets(
        name=metadata.get("general.name", str, PART_SUFFIX.sub("", metadata.path.name).removesuffix(".gguf")),
        tokenizer=tokenizer,
        template=metadata.get("tokenizer.chat_template", str, "") or None,
        bos=tokenizer.id_to_token(bos[0]) if bos else None,
        eos=tokenizer.id_to_token(eos[0]) if eos else None,
        stop_tokens=frozenset(stops + _family_stop_tokens(family, tokenizer)),
        sampling=_sampling(family, metadata.under("general.sampling."), GGUF_SAMPLING),
        template_defaults={},
        chat_formats=family.chat_formats,
    )


def folder_text(folder: Path, config: Fields) -> TextAssets:
    family = json_family(config)
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    settings = read_optional_json(folder / "tokenizer_config.json")
    generation = read_optional_json(folder / "generation_config.json")
    sources = config, config.section("text_config"), generation
    stops = [token for fields in sources for token in _token_ids(fields, "eos_token_id", tokenizer)]
    return TextAssets(
        name=repository_of(folder) or folder.resolve().name,
        tokenizer=tokenizer,
        template=_template(folder / "chat_template.jinja", settings),
        bos=_token_text(settings, "bos_token"),
        eos=_token_text(settings, "eos_token"),
        stop_tokens=frozenset(stops + _family_stop_tokens(family, tokenizer)),
        sampling=_sampling(family, generation, JSON_SAMPLING),
        template_defaults=generation.get("default_chat_template_kwargs", dict, {}),
        chat_formats=family.chat_formats,
    )


def _read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_buffer(path.read_text(encoding="utf-8-sig").encode())
    except ValueError as error:
        raise TidegateError(f"{path} is not a valid tokenizer ({error}); download it again") from error
    # A tokenizer saved after training may still cut or pad to the training length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _template(path: Path, settings: Fields) -> str | None:
    if path.exists():
        try:
            return path.read_text(encoding="utf-8-sig")
        except ValueError as error:
            raise TidegateError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    template = settings.get("chat_template", str, "")
    if path.name in template and len(template.splitlines()) == 1:  # Some releases only include the file.
        raise TidegateError(f"{path} is missing, and {settings.path.name} refers to it; download it")
    return template or None


def _token_text(settings: Fields, key: str) -> str | None:
    if isinstance(settings.values.get(key), dict):
        return settings.section(key).get("content", str)
    return settings.get(key, str, "") or None


def _token_ids(fields: Fields, key: str, tokenizer: Tokenizer) -> list[int]:
    ids = fields.items(key, int, [])
    if not all(0 <= token < tokenizer.get_vocab_size() for token in ids):
        raise fields.invalid(key, "in the vocabulary")
    return ids


def _family_stop_tokens(family: Family, tokenizer: Tokenizer) -> list[int]:
    ids = map(tokenizer.token_to_id, family.stop_tokens)
    return [token for token in ids if token is not None]


def _sampling(family: Family, fields: Fields, keys: dict[str, str]) -> dict[str, float]:
    stated = {name: key for name, key in keys.items() if key in fields}
    if not stated:
        return dict(family.sampling)
    sampling: dict[str, float] = {}
    for name, key in stated.items():
        if name == "top_k":
            if (top_k := fields.get(key, int)) > 0:  # Both 0 and -1 mean no limit.
                sampling[name] = top_k
            continue
        sampling[name] = fields.number(key, may_be_zero=name in ("temperature", "min_p"))
        if name in ("top_p", "min_p") and sampling[name] > 1:
            raise fields.invalid(key, "at most 1")
    return sampling
