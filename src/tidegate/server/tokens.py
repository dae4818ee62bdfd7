"""POST /tokenize, /detokenize and /apply-template, which take both llama-server's fields and vLLM's."""

from pydantic import AliasChoices, Field, StrictInt

from tidegate.chat.options import Fields
from tidegate.chat.wire import Chat
from tidegate.server.service import Model
from tidegate.server.writer import Json


class _Text(Fields):
    text: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_bos: bool | None = Field(default=None, validation_alias=AliasChoices("add_special", "add_special_tokens"))


class _Tokens(Fields):
    tokens: list[StrictInt]


def tokenize(given: Json, model: Model) -> Json:
    vocabulary = model.frontend.vocabulary
    if "messages" in given:
        tokens = model.frontend.tokenize(Chat.read(given).conversation())
    else:
        body = _Text.read(given)
        # Each server's field comes with that server's default.
        tokens = vocabulary.encode(body.text, "prompt" in given if body.add_bos is None else body.add_bos)
    pieces = (
        [{"id": token, "piece": vocabulary.decode([token])} for token in tokens] if given.get("with_pieces") else []
    )
    return {"tokens": pieces or tokens, "count": len(tokens), "max_model_len": model.frontend.context}


def detokenize(given: Json, model: Model) -> Json:
    tokens = _Tokens.read(given).tokens
    model.frontend.vocabulary.check(tokens, "tokens")
    text = model.frontend.vocabulary.decode(tokens)
    return {"content": text, "prompt": text}


def apply_template(given: Json, model: Model) -> Json:
    return {"prompt": model.frontend.render(Chat.read(given).conversation())}
