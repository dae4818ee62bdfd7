"""An HTTP client for one server. It follows no proxy or redirect, which would skew timings and could leak the key."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from tidegate.errors import TidegateError

Json = dict[str, Any]
TIMEOUT_S = 1800  # Some servers send nothing during a long prefill.
QUOTED_CHARACTERS = 300


class ServerError(TidegateError):
    """The server was unreachable, refused the request, or broke the protocol. The message may quote it."""


@dataclass(frozen=True)
class Endpoint:
    url: str  # without /v1
    api_key: str | None = field(default=None, repr=False)
    model_name: str | None = None  # None means the first model that the server lists.

    @property
    def label(self) -> str:
        return self.url.partition("://")[2]

    @cached_property
    def model_entry(self) -> Json:
        """The model's entry in /v1/models."""
        with self.parsing_reply("/v1/models"):
            entries = {entry["id"]: entry for entry in self.get("/v1/models")["data"]}
        if not entries:
            raise ServerError(f"{self.label} lists no model; load one")
        name = self.model_name or next(iter(entries))
        if name not in entries:
            raise ServerError(f"{self.label} does not list {name!r}; give --model-name one of {list(entries)}")
        return entries[name]

    @property
    def is_tidegate(self) -> bool:
        return self.model_entry.get("owned_by") == "tidegate"

    @property
    def context(self) -> int | None:
        """The longest sequence, if the server lists it as vLLM or llama-server does."""
        with self.parsing_reply("/v1/models"):
            context = self.model_entry.get("max_model_len") or (self.model_entry.get("meta") or {}).get("n_ctx")
        return context if isinstance(context, int) and context > 0 else None

    def get(self, path: str) -> Json:
        with self._response("GET", path, None) as response:
            return self._parse(response.read())

    def post(self, path: str, **body: Any) -> Json:
        with self._response("POST", path, {"model": self.model_entry["id"], **body}) as response:
            return self._parse(response.read())

    def stream(self, path: str, **body: Any) -> Iterator[Json]:
        """Yields server-sent events as they arrive. Closing the iterator disconnects."""
        body |= {"model": self.model_entry["id"], "stream": True, "stream_options": {"include_usage": True}}
        with self._response("POST", path, body) as response:
            for line in response:
                name, _, data = line.partition(b":")
                if name != b"data":
                    continue
                if data.strip() == b"[DONE]":
                    return
                yield self._parse(data)
        raise ServerError(f"{self.label} hung up before the reply ended; see its log")

    def tokenize(self, text: str, add_bos: bool) -> list[int]:
        """Calls /tokenize with both llama-server's and vLLM's fields, since OpenAI's protocol has no such route."""
        fields = {"content": text, "add_special": add_bos, "prompt": text, "add_special_tokens": add_bos}
        with self.parsing_reply("/tokenize"):
            return list(self.post("/tokenize", **fields)["tokens"])

    @contextmanager
    def parsing_reply(self, path: str) -> Iterator[None]:
        """Turns an error from code that reads a malformed reply into a `ServerError`."""
        try:
            yield
        except (LookupError, TypeError, AttributeError) as error:
            raise ServerError(f"{self.label} answered {path} in an unknown shape ({error!r}); check the URL") from None

    @contextmanager
    def _response(self, method: str, path: str, body: Json | None) -> Iterator[HTTPResponse]:
        url = urlsplit(self.url)
        connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
        headers = {"Content-Type": b"application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}".encode()
        try:
            payload = None if body is None else json.dumps(body).encode()
            with closing(connect(url.netloc, timeout=TIMEOUT_S)) as connection:
                connection.request(method, url.path + path, payload, headers)
                with connection.getresponse() as response:
                    if response.status == 401:
                        raise ServerError(f"{self.label} wants its API key; give it with --api-key")
                    if response.status != 200:
                        message = _quote(response.read())
                        raise ServerError(f"{self.label} answered {path} with {response.status}: {message}")
                    yield response
        except (OSError, HTTPException) as error:
            raise ServerError(f"no answer from {self.url} ({error!r}); check the URL, and that it is running") from None

    def _parse(self, data: bytes) -> Json:
        try:
            parsed = json.loads(data)
        except ValueError:
            raise ServerError(f"{self.label} sent {_quote(data)!r}, which is not JSON; check the URL") from None
        if not isinstance(parsed, dict) or parsed.get("error"):
            raise ServerError(f"{self.label} failed the request: {_quote(data)}")
        return parsed


def _quote(data: bytes) -> str:
    return " ".join(data.decode(errors="replace").split())[:QUOTED_CHARACTERS]
