"""The checks of `tidegate check`, which a correctly served Laguna or Qwen3.5 passes. Generated code is never run."""

import ast
import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from tidegate.client.endpoint import Endpoint, Json, ServerError

CHAT = "/v1/chat/completions"
ANSWER_TOKENS, THINKING_TOKENS = 512, 3072
QUOTED_CHARACTERS = 120

GREETING = "Hello, world!"  # Its tokens tell which of these models a server has.
TOKENIZER_VECTORS = {
    "Laguna": {
        GREETING: [6352, 81, 3078, 70],
        "IT'S DON'T WE'RE": [1418, 27801, 62787, 28958, 42920, 76, 1113],
        "\t\t  \n  \t": [12972, 268, 8581],
        "<think></think><assistant></assistant>": [18, 19, 23, 24],
    },
    "Qwen3.5": {  # Qwen3.6 has the same tokenizer.
        GREETING: [9419, 11, 1814, 0],
        "IT'S DON'T WE'RE": [922, 12887, 42803, 16813, 19076, 90902],
        "潮汐 🌊 नमस्ते e\u0301": [144608, 10838, 234, 232, 149518, 84237, 150104, 153348, 3825],
        "<think></think><|im_start|><|im_end|>": [248068, 248069, 248045, 248046],
    },
}
# From patrickbdevaney/laguna-s1-cuda-server, for the July NVFP4 release of S 2.1.
REFERENCE_QUESTION = "Write a Python function that returns the first n prime numbers."
REFERENCE_PROMPT_TOKENS = 54
REFERENCE_REPLY = [33586, 81, 397, 874, 367, 2440, 330, 2833]
REFERENCE_LIKELIEST = (33586, 785, 3791)

FUNCTIONS = {
    "is_palindrome": "tells whether a string reads the same backwards",
    "merge_sorted": "merges two sorted lists into one",
}
EXPRESSIONS = {"sum(range(5)) + 7": "17", "'tidegate'[4:].upper() * 2": "GATEGATE"}
READ_FILE = {
    "name": "read_file",
    "description": "Read the first lines of a file.",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}},
        "required": ["path", "lines"],
    },
}
MIN_DRAFTS = 24  # Fewer draft tokens than this say nothing about the drafter.
MIN_ACCEPTANCE = 0.05  # A mismatched drafter gets almost none accepted, and a matching one 20% or more.


class Verdict(Enum):
    PASS = "pass"
    FAIL = "FAIL"
    NOTE = "note"  # This is information, and neither a pass nor a failure.


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    detail: str  # one line, in which the model's words are quoted


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str
    finish_reason: str
    prompt_tokens: int
    message: Json  # the assistant's message as received, for the next turn


class ChatProbe:
    """Asks questions with greedy sampling, and keeps the server's timings for every answer."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.timings: list[Json] = []

    def ask(self, question: str, *later: Json, thinking: bool = False, **fields: Any) -> Answer:
        reply = self.endpoint.post(
            CHAT,
            messages=[{"role": "user", "content": question}, *later],
            temperature=0,
            max_tokens=THINKING_TOKENS if thinking else ANSWER_TOKENS,
            chat_template_kwargs={"enable_thinking": thinking},
            **fields,
        )
        self.timings.append(reply.get("timings", {}))
        message, finish_reason = reply["choices"][0]["message"], reply["choices"][0]["finish_reason"]
        reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
        text, prompt_tokens = message.get("content") or "", reply["usage"]["prompt_tokens"]
        return Answer(text, reasoning.strip(), finish_reason, prompt_tokens, message)


def run_checks(endpoint: Endpoint, recall_tokens: int) -> Iterator[tuple[str, Finding]]:
    checks: dict[str, Callable[[ChatProbe], Finding]] = {
        "tokenizer": check_tokenizer,
        "first tokens": check_first_tokens,
        **{f"writes code {n}": partial(check_writing, name=name) for n, name in enumerate(FUNCTIONS, 1)},
        **{f"reads code {n}": partial(check_reading, expression=code) for n, code in enumerate(EXPRESSIONS, 1)},
        "tool call": check_tool_call,
        "thinking on": partial(check_thinking, thinking=True),
        "thinking off": partial(check_thinking, thinking=False),
        "recall": partial(check_recall, tokens=recall_tokens),
        "drafts": check_drafts,
    }
    probe = ChatProbe(endpoint)
    for name, check in checks.items():
        try:
            with endpoint.parsing_reply(f"the check of {name}"):
                finding = check(probe)
        except ServerError as error:
            finding = Finding(Verdict.FAIL, str(error))
        yield name, finding


def _known_model(greeting: list[int]) -> str | None:
    return next((model for model, vectors in TOKENIZER_VECTORS.items() if vectors[GREETING] == greeting), None)


def check_tokenizer(probe: ChatProbe) -> Finding:
    greeting = probe.endpoint.tokenize(GREETING, add_bos=False)
    if (model := _known_model(greeting)) is None:
        known = " and ".join(f"{model}'s is {vectors[GREETING]}" for model, vectors in TOKENIZER_VECTORS.items())
        return Finding(Verdict.FAIL, f"{GREETING!r} is {greeting}, and {known}")
    for text, expected in TOKENIZER_VECTORS[model].items():
        if (tokens := probe.endpoint.tokenize(text, add_bos=False)) != expected:
            return Finding(Verdict.FAIL, f"{text!r} is {tokens}, and {model}'s is {expected}")
    return Finding(Verdict.PASS, f"{len(TOKENIZER_VECTORS[model])} texts have {model}'s tokens")


def check_first_tokens(probe: ChatProbe) -> Finding:
    """Compares the first tokens with a reference. Other models and revisions differ, so a mismatch is only a note."""
    reply = probe.endpoint.post(
        CHAT,
        messages=[{"role": "user", "content": REFERENCE_QUESTION}],
        chat_template_kwargs={"enable_thinking": True},
        temperature=0,
        max_tokens=len(REFERENCE_REPLY),
        logprobs=True,
        top_logprobs=1,
    )
    length = reply["usage"]["prompt_tokens"]
    tokens = [entry.get("id") for entry in reply["choices"][0]["logprobs"]["content"]]
    is_close = length == REFERENCE_PROMPT_TOKENS and tokens[0] in REFERENCE_LIKELIEST
    reference = f"Laguna S 2.1 of July has {REFERENCE_PROMPT_TOKENS}, then {REFERENCE_REPLY}"
    return Finding(Verdict.PASS if is_close else Verdict.NOTE, f"{length} prompt tokens, then {tokens}; {reference}")


def check_writing(probe: ChatProbe, name: str) -> Finding:
    answer = probe.ask(f"Write a Python function `{name}` that {FUNCTIONS[name]}. Reply with one code block.")
    block = re.search(r"```\w*\n(.*?)```", answer.text, re.DOTALL)
    try:
        tree = ast.parse(block[1] if block else answer.text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two are the parser's "too deep"
        return Finding(Verdict.FAIL, f"not valid Python: {_quote(answer.text)}")
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name]
    if not any(isinstance(node, ast.Return) for function in functions for node in ast.walk(function)):
        return Finding(Verdict.FAIL, f"no {name} that returns something: {_quote(answer.text)}")
    return Finding(Verdict.PASS, f"valid Python that defines {name}")


def check_reading(probe: ChatProbe, expression: str) -> Finding:
    answer = probe.ask(f"What is the value of `{expression}` in Python? Reply with the value only.")
    return _judge(_says(answer, EXPRESSIONS[expression]), f"{expression} was answered with {_quote(answer.text)}")


def check_tool_call(probe: ChatProbe) -> Finding:
    question = "Read the first 3 lines of harbour.txt, and tell me the berth number in them."
    tools = [{"type": "function", "function": READ_FILE}]
    answer = probe.ask(question, tools=tools)
    if not (calls := answer.message.get("tool_calls")):
        return Finding(Verdict.FAIL, f"no call: {_quote(answer.text)}")
    name, arguments = calls[0]["function"]["name"], calls[0]["function"]["arguments"]
    called = f"called {_quote(name)} with {_quote(arguments)}"
    try:
        values = json.loads(arguments)
    except ValueError:
        return Finding(Verdict.FAIL, f"{called}, which is not JSON")
    if name != "read_file" or values.get("lines") != 3 or not str(values.get("path")).endswith("harbour.txt"):
        return Finding(Verdict.FAIL, called)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Ship: Ada\nBerth: 417\nTide: low"} for call in calls
    ]
    answer = probe.ask(question, answer.message, *results, tools=tools)
    return _judge(_says(answer, "417"), f"{called}, then said {_quote(answer.text)}")


def check_thinking(probe: ChatProbe, thinking: bool) -> Finding:
    answer = probe.ask("What is the sum of all the prime numbers below 20?", thinking=thinking)
    detail = f"{len(answer.reasoning)} characters of reasoning, then {_quote(answer.text)}"
    is_correct = _says(answer, "77") and "think>" not in answer.text
    if is_correct and thinking and not answer.reasoning:
        return Finding(Verdict.NOTE, f"{detail}; a model may choose not to think")
    return _judge(is_correct and bool(answer.reasoning) == thinking, detail)


def check_recall(probe: ChatProbe, tokens: int) -> Finding:
    """Hides three codes far outside the sliding window, where only the full-attention layers can find them."""
    rng = random.Random(tokens)
    lines = [f"Entry {n}: the tide rose {rng.randint(100, 999)} cm, and the gate held." for n in range(tokens // 8)]
    whole = len(probe.endpoint.tokenize("\n".join(lines), add_bos=False))
    lines = lines[: len(lines) * tokens // max(whole, 1)]
    codes = {gate: str(rng.randint(10000, 99999)) for gate in ("north", "east", "south")}
    for (gate, code), depth in zip(codes.items(), (0.1, 0.5, 0.8), strict=True):
        lines.insert(int(depth * len(lines)), f"The code of the {gate} gate is {code}.")
    answer = probe.ask("\n".join([*lines, "", "What are the codes of the north, east and south gates?"]))
    found = sum(code in answer.text for code in codes.values())
    detail = f"{found} of {len(codes)} codes from {answer.prompt_tokens:,} tokens: {_quote(answer.text)}"
    return _judge(found == len(codes), detail)


def check_drafts(probe: ChatProbe) -> Finding:
    if not any(probe.timings):
        return Finding(Verdict.NOTE, "unknown: no answer came with timings")
    drafted, accepted = (sum(each.get(key, 0) for each in probe.timings) for key in ("draft_n", "draft_n_accepted"))
    if not drafted:
        return Finding(Verdict.NOTE, "none: the server has no --draft, or found that drafting is slower")
    detail = f"{accepted} of {drafted} accepted ({accepted / drafted:.0%})"
    if drafted < MIN_DRAFTS:
        return Finding(Verdict.NOTE, f"{detail}, too few to judge")
    if accepted / drafted < MIN_ACCEPTANCE:
        return Finding(Verdict.FAIL, f"{detail}; is the drafter from another release?")
    return Finding(Verdict.PASS, detail)


def _says(answer: Answer, word: str) -> bool:
    return answer.finish_reason == "stop" and word in re.findall(r"\w+", answer.text)


def _judge(is_right: bool, detail: str) -> Finding:
    return Finding(Verdict.PASS if is_right else Verdict.FAIL, detail)


def _quote(text: str) -> str:
    half = QUOTED_CHARACTERS // 2
    return repr(text if len(text) <= QUOTED_CHARACTERS else f"{text[:half]} ... {text[-half:]}")
