"""Times an agent's task: a long prompt, and then turns that each add a tool result to the cached conversation."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum

from tidegate.client.endpoint import Endpoint, ServerError
from tidegate.client.figures import TaskResult, Timed, summarize_task
from tidegate.client.prompts import PROMPTS
from tidegate.client.timing import Workload, time_completion, time_in_turns
from tidegate.errors import TidegateError

PROBE_TOKENS = 16


@dataclass(frozen=True)
class Task:
    """Sizes are in tokens. They are an estimate of a coding agent's, whose tool results are mostly short."""

    first_prompt: int = 12000
    tool_results: tuple[int, ...] = (60, 2500, 180, 900, 40, 6000, 320, 120, 1500, 75, 480, 220)
    new_tokens: int = 128  # in each reply

    @property
    def added(self) -> tuple[int, ...]:
        """What each turn adds to the conversation, apart from its reply."""
        return self.first_prompt, *self.tool_results

    @property
    def context(self) -> int:
        """The context that it needs. Some servers end a reply one token before their context is full."""
        return sum(self.added) + len(self.added) * self.new_tokens + 1

    def shortened_to(self, context: int) -> "Task":
        """Shrinks the first prompt and the tool results by one factor, until the task fits. The replies stay."""
        total = sum(self.added)
        reserved = self.context - total
        room = min(context - reserved, total)
        first_prompt, *tool_results = (tokens * room // total for tokens in self.added)
        if min(tool_results) < 1:
            shortest = reserved + -(-total // min(self.tool_results))
            raise TidegateError(
                f"the task needs a context of {self.context:,} tokens, or {shortest:,} when shortened, but has "
                f"{context:,}; give it a longer context, or lower --new-tokens"
            )
        return replace(self, first_prompt=first_prompt, tool_results=tuple(tool_results))


class Replies(StrEnum):
    """What stands for a reply in the next turn's prompt. Only the tokens that the server wrote are in its cache."""

    TOKEN_IDS = "token_ids"
    TOKENIZED_TEXT = "tokenized_text"
    FILLER = "filler"


def measure_task(
    endpoints: list[Endpoint], task: Task, workload: Workload, say: Callable[[str], None]
) -> list[TaskResult]:
    """Measures the task on each server."""
    workload = replace(workload, new_tokens=task.new_tokens)
    replies = {endpoint: _best_replies(endpoint, workload) for endpoint in endpoints}

    def time_round(endpoint: Endpoint, seeds: list[int], index: int) -> list[Timed]:
        say(f"Timing the task on {endpoint.label}, round {index + 1} of {workload.rounds}")
        return _time_task(endpoint, task, seeds, workload, replies[endpoint])

    rounds, errors = time_in_turns(endpoints, workload, len(task.added), time_round)
    return [
        TaskResult(endpoint.label, replies[endpoint], error=errors[endpoint])
        if endpoint in errors
        else TaskResult(endpoint.label, replies[endpoint], summarize_task(rounds[endpoint]))
        for endpoint in endpoints
    ]


def _best_replies(endpoint: Endpoint, workload: Workload) -> Replies:
    """OpenAI's protocol has neither token ids in a reply nor /tokenize, so a server may ignore or refuse each."""
    with suppress(ServerError):
        prompt = PROMPTS[workload.prompts](endpoint, PROBE_TOKENS, random.getrandbits(64))
        if time_completion(endpoint, prompt, replace(workload, new_tokens=1), with_token_ids=True).token_ids:
            return Replies.TOKEN_IDS
    with suppress(ServerError):
        if endpoint.tokenize("text", add_bos=False):
            return Replies.TOKENIZED_TEXT
    return Replies.FILLER


def _time_task(endpoint: Endpoint, task: Task, seeds: list[int], workload: Workload, replies: Replies) -> list[Timed]:
    # The whole conversation is made first, with filler for the replies, so that one turn follows another at once.
    conversation: list[int] = []
    depths = []
    for added, seed in zip(task.added, seeds, strict=True):
        depths.append(len(conversation) + added)
        skipped = 1 if conversation else 0  # Only the first prompt may start with BOS.
        conversation += PROMPTS[workload.prompts](endpoint, skipped + added + task.new_tokens, seed)[skipped:]

    turns: list[Timed] = []
    for depth in depths:
        try:
            timed = time_completion(
                endpoint,
                conversation[:depth],
                workload,
                is_fresh=not turns,
                with_token_ids=replies is Replies.TOKEN_IDS,
            )
        except ServerError as error:
            where = f"in turn {len(turns) + 1}, at a depth of {depth:,}"
            raise ServerError(f"{error} ({where}; if the context is too short, give --task-context)") from None
        turns.append(timed)
        reply = endpoint.tokenize(timed.text, add_bos=False) if replies is Replies.TOKENIZED_TEXT else timed.token_ids
        reply = reply[: task.new_tokens]  # Every server gets the same depths, however its text is tokenized.
        conversation[depth : depth + len(reply)] = reply
    return turns
