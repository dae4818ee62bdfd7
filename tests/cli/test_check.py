"""`tidegate check`. Right answers come from a stand-in for a good model; the command runs on a server that has none."""

import json
import re

import pytest

from tests.support.serving import serving, write_chat_model
from tidegate.cli.main import main
from tidegate.client import checks
from tidegate.client.checks import Verdict, run_checks
from tidegate.client.endpoint import Endpoint


def call_of(arguments):
    return {"tool_calls": [{"id": "1", "function": {"name": "read_file", "arguments": arguments}}]}


class GoodModel(Endpoint):
    """Answers correctly, but for the questions that contain a key of `wrong_answers`."""

    vectors = checks.TOKENIZER_VECTORS["Laguna"]

    def __init__(self, wrong_answers=(), **timings):
        super().__init__("http://good")
        vars(self).update(wrong_answers=dict(wrong_answers), timings={"prompt_n": 1, **timings})

    def tokenize(self, text, add_bos):
        return self.vectors.get(text) or [0] * (len(text) // 4)

    def post(self, path, messages, chat_template_kwargs, **_):
        question, thinking = messages[-1]["content"], chat_template_kwargs["enable_thinking"]
        answers = {
            "is_palindrome": {"content": "```python\ndef is_palindrome(s):\n    return s == s[::-1]\n```"},
            "merge_sorted": {"content": "def merge_sorted(a, b):\n    return sorted(a + b)"},
            "range(5)": {"content": "17"},
            "upper()": {"content": "'GATEGATE'"},
            "harbour": call_of(json.dumps({"path": "./harbour.txt", "lines": 3})),
            "Berth": {"content": "It is 417."},
            "below 20": {"content": "**77**", "reasoning_content": "2 + 3" * thinking},
            "gates?": {"content": " ".join(re.findall(r"gate is (\d+)", question))},
            "first n prime": {},
        } | self.wrong_answers
        message = next(answer for cue, answer in answers.items() if cue in question)
        logprobs = {"content": [{"id": token} for token in checks.REFERENCE_REPLY]}
        choice = {"message": message, "finish_reason": "stop", "logprobs": logprobs}
        return {"choices": [choice], "usage": {"prompt_tokens": 54}, "timings": self.timings}


def unpassed(model):
    return {name: found.verdict for name, found in run_checks(model, 2000) if found.verdict is not Verdict.PASS}


def test_a_good_model_passes_and_drafts_are_judged_if_there_are_any():
    assert unpassed(GoodModel()) == {"drafts": Verdict.NOTE}
    assert unpassed(GoodModel(draft_n=10, draft_n_accepted=4)) == {}
    assert unpassed(GoodModel(draft_n=10, draft_n_accepted=0)) == {"drafts": Verdict.FAIL}
    assert unpassed(GoodModel(draft_n=1, draft_n_accepted=0)) == {"drafts": Verdict.NOTE}


@pytest.mark.parametrize(
    ("cue", "answer", "failed"),
    [
        ("is_palindrome", {"content": "def is_palindrome(s): return (("}, {"writes code 1"}),
        ("is_palindrome", {"content": "-" * 100_000 + "1"}, {"writes code 1"}),
        ("merge_sorted", {"content": "raise SystemExit('it was run')"}, {"writes code 2"}),
        ("range(5)", {"content": "170"}, {"reads code 1"}),
        ("harbour", {"content": "<tool_call>read_file"}, {"tool call"}),
        ("harbour", call_of('{"path": "harbour.txt", "lines": "3"}'), {"tool call"}),
        ("harbour", call_of('{"path": '), {"tool call"}),
        ("Berth", {"content": None}, {"tool call"}),
        ("below 20", {"content": "77", "reasoning": "Always."}, {"thinking off"}),
        ("below 20", {"content": "Hm.</think>77"}, {"thinking on", "thinking off"}),
        ("gates?", {"content": "I forget."}, {"recall"}),
    ],
)
def test_each_wrong_answer_fails_its_own_check(cue, answer, failed):
    model = GoodModel({cue: answer}, draft_n=10, draft_n_accepted=10)
    assert unpassed(model) == dict.fromkeys(failed, Verdict.FAIL)


def test_the_tokenizer_is_judged_as_that_of_the_model_that_it_resembles():
    model, qwen = GoodModel(), checks.TOKENIZER_VECTORS["Qwen3.5"]
    findings = []
    for model.vectors in (qwen, qwen | {"IT'S DON'T WE'RE": [1]}, {}):
        findings.append(checks.check_tokenizer(checks.ChatProbe(model)))
    assert [finding.verdict for finding in findings] == [Verdict.PASS, Verdict.FAIL, Verdict.FAIL]
    assert [("Laguna" in finding.detail, "Qwen3.5" in finding.detail) for finding in findings[1:]] == [(0, 1), (1, 1)]


def test_the_report_describes_the_server_and_hides_its_key(tmp_path, capsys):
    flags = ["--api-key", "sésame", "--model-name", "odd\n```\x1b[2J", "-c", "4K"]
    with serving(write_chat_model(tmp_path / "model"), *flags) as server:
        assert main(["check", server.url]) == 1
        assert "--api-key" in capsys.readouterr().err
        assert main(["check", server.url, "--api-key", "sésame"]) == 1
    report = capsys.readouterr().out
    assert [line for line in report.splitlines() if line.startswith("```")] == ["```text", "```"]
    assert all(text in report for text in ("The plan: recite.", "0 of 3 codes", "has no --draft", "0 passed, 9 failed"))
    assert not any(text in report for text in ("sésame", "\x1b"))
