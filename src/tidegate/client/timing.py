"""Times completions by the client's clock, so that every server is measured in the same way."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

from tidegate.client.endpoint import Endpoint, ServerError
from tidegate.client.figures import Case, Result, Timed, summarize
from tidegate.client.prompts import PROMPTS

COMPLETIONS = "/v1/completions"
MAX_CACHED_TOKENS = 8  # Fresh prompts can share this many tokens: BOS and the first digits.


@dataclass(frozen=True)
class Workload:
    prompts: str = "code"
    new_tokens: int = 256
    warm_ups: int = 1
    repeats: int = 3
    temperature: float = 0.0
    top_k: int | None = None

    @property
    def rounds(self) -> int:
        return self.warm_ups + self.repeats


def measure(endpoints: list[Endpoint], case: Case, workload: Workload) -> list[Result]:
    """Measures one case on each server."""
    rounds, errors = time_in_turns(
        endpoints, workload, case.streams, lambda endpoint, seeds, _: _time_round(endpoint, case.depth, seeds, workload)
    )
    return [
        Result(endpoint.label, case, error=errors[endpoint])
        if endpoint in errors
        else Result(endpoint.label, case, summarize(rounds[endpoint]))
        for endpoint in endpoints
    ]


def time_in_turns(
    endpoints: list[Endpoint],
    workload: Workload,
    prompts: int,
    time_round: Callable[[Endpoint, list[int], int], list[Timed]],
) -> tuple[dict[Endpoint, list[list[Timed]]], dict[Endpoint, str]]:
    """Returns each server's rounds after the warm-ups, and the error of each one that failed.

    The servers take turns on the same prompts, so that drift affects all alike. `time_round` gets a server, a seed for
    each of the round's prompts, and the round's index.
    """
    rounds: dict[Endpoint, list[list[Timed]]] = {endpoint: [] for endpoint in endpoints}
    errors: dict[Endpoint, str] = {}
    for index in range(workload.rounds):
        seeds = [random.getrandbits(64) for _ in range(prompts)]
        for endpoint in endpoints:
            if endpoint not in errors:
                try:
                    rounds[endpoint].append(time_round(endpoint, seeds, index))
                except ServerError as error:
                    errors[endpoint] = str(error)
    return {endpoint: timed[workload.warm_ups :] for endpoint, timed in rounds.items()}, errors


def _time_round(endpoint: Endpoint, depth: int, seeds: list[int], workload: Workload) -> list[Timed]:
    prompts = [PROMPTS[workload.prompts](endpoint, depth, seed) for seed in seeds]
    with ThreadPool(len(prompts)) as pool:  # an executor's threads would make Ctrl-C wait for the replies
        return pool.map(lambda prompt: time_completion(endpoint, prompt, workload), prompts, chunksize=1)


def time_completion(
    endpoint: Endpoint, prompt: list[int], workload: Workload, is_fresh: bool = True, with_token_ids: bool = False
) -> Timed:
    """Times one reply. If the prompt `is_fresh`, it is an error for the server to have it cached."""
    options: dict[str, Any] = {"max_tokens": workload.new_tokens, "temperature": workload.temperature}
    if workload.top_k is not None:
        options["top_k"] = workload.top_k
    if with_token_ids:
        options["return_token_ids"] = True
    arrivals: list[float] = []
    token_ids: list[int] = []
    text = ""
    ended, usage = None, None
    sent = time.perf_counter()
    with endpoint.parsing_reply(COMPLETIONS):
        for chunk in endpoint.stream(COMPLETIONS, prompt=prompt, ignore_eos=True, **options):
            now = time.perf_counter()
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                if choice.get("text") or choice.get("token_ids"):  # an empty one may be a heartbeat
                    arrivals.append(now)
                    text += choice.get("text") or ""
                    token_ids += choice.get("token_ids") or []
                if choice.get("finish_reason"):
                    ended = now
        if usage is None or ended is None:
            raise ServerError(f"{endpoint.label} streamed no usage or no finish_reason; it cannot be measured")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        generated = usage["completion_tokens"]
    if is_fresh and (cached or 0) > MAX_CACHED_TOKENS:
        raise ServerError(f"{endpoint.label} had {cached} tokens of a fresh prompt cached; is it named twice?")
    if generated != workload.new_tokens:
        raise ServerError(
            f"{endpoint.label} wrote {generated} tokens of {workload.new_tokens}; "
            "it needs a longer context, or does not honour ignore_eos"
        )
    if generated > 1 and len(arrivals) < 2:
        raise ServerError(f"{endpoint.label} streamed {generated} tokens in one piece or none; they cannot be timed")
    return Timed(len(prompt), generated, sent, arrivals or [ended], ended, cached, text, token_ids)
