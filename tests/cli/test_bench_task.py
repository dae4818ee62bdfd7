"""`tidegate bench --task`: its arithmetic, and the command on a real engine and on servers that offer less."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise, takewhile

import pytest

from tests.support.serving import REAL, serving, write_chat_model
from tidegate.cli.main import main
from tidegate.client.figures import Figure, Timed, Turn, summarize_task
from tidegate.client.task import Task
from tidegate.errors import TidegateError

QUICK = ["--task", "--new-tokens", "2", "--warm-ups", "0", "--repeats", "1"]
REPLY = [7, 8]


class Caching(BaseHTTPRequestHandler):
    """Replies with REPLY, and caches the last conversation. A token's text is its id."""

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "other", **self.server.listed}]}))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            status = 200 if server.tokenize else 404
            return self.answer(status, json.dumps({"tokens": server.tokenize and server.tokenize(body["content"])}))
        prompt, reply = body["prompt"], REPLY[: body["max_tokens"]]
        if len(prompt) > server.context or ("return_token_ids" in body and server.token_ids == "refused"):
            return self.answer(400, "refused")
        has_ids = "return_token_ids" in body and server.token_ids == "returned"
        events = [{"choices": [{"text": str(token), "token_ids": [token] if has_ids else None}]} for token in reply]
        cached = sum(takewhile(bool, map(int.__eq__, server.cached, prompt)))
        details = {"cached_tokens": cached} if server.reports_cached else None
        usage = {"completion_tokens": len(reply), "prompt_tokens_details": details}
        events.append({"choices": [{"finish_reason": "length"}], "usage": usage})
        server.cached = prompt + reply
        server.prompts.append(prompt)
        return self.answer(200, "".join(f"data: {line}\n\n" for line in [*map(json.dumps, events), "[DONE]"]))

    def answer(self, status, text):
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def start():
    servers = []

    def start(**changes):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Caching))
        offers = {"listed": {}, "context": 10**6, "token_ids": "returned", "tokenize": None, "reports_cached": True}
        vars(server).update(offers | changes, url=f"http://127.0.0.1:{server.server_port}", cached=[], prompts=[])
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def bench(tmp_path):
    def bench(*arguments, status=0):
        assert main(["bench", "--prompts", "ids", *QUICK, "--json", str(tmp_path / "all.json"), *arguments]) == status
        return json.loads((tmp_path / "all.json").read_text())

    return bench


def turns_of(report, server=0):
    return report["task"]["results"][server]["figures"]["turns"]


def digits(text):
    return [int(character, 36) for character in text]


def test_the_figures_follow_from_the_times():
    def round_of(slowness, cached):
        turns = [(100, 0, 0, 4), (130, cached, 10, 1), (145, None, 20, 2)]
        return [
            Timed(depth, 10, sent, [sent + slowness * wait], sent + slowness * (wait + 1), cached)
            for depth, cached, sent, wait in turns
        ]

    figures = summarize_task([round_of(1, 109), round_of(2, 64), round_of(0.5, 109)])
    assert figures.turns[1:] == [Turn(20, 130, 64, Figure(1, 0.5, 2)), Turn(5, 145, None, Figure(2, 1, 4))]
    assert (figures.waits_s, figures.total_s) == (Figure(3, 1.5, 6), Figure(10, 5, 20))


def test_a_shortened_task_fills_the_context_and_keeps_every_turn():
    assert Task().shortened_to(26060) == Task().shortened_to(10**6) == Task()
    for context in (2275, 4096, 8192, 26059):
        task = Task().shortened_to(context)
        assert context - 13 <= task.context <= context
        assert (len(task.added), task.new_tokens, min(task.added) > 0) == (13, 128, True)
    with pytest.raises(TidegateError, match="26,060 tokens, or 2,275 when shortened, but has 2,274"):
        Task().shortened_to(2274)


def test_a_real_engine_computes_only_what_each_turn_adds(tmp_path, bench, capsys):
    with serving(write_chat_model(tmp_path / "model"), "-c", "800", "-t", "1", "--device", "cpu", program=REAL) as real:
        report = bench(real.url, "--prompts", "code", "--new-tokens", "4")
    first, *later = turns_of(report)
    # A reply's last token is never computed while it is written.
    assert [turn["depth"] - turn["cached_tokens"] - 1 for turn in later] == report["task"]["tool_results"]
    assert (first["depth"], report["task"]["is_shortened"]) == (report["task"]["first_prompt"], True)
    assert "The task is shortened" in capsys.readouterr().out


def test_the_tables_and_the_json_have_every_turn_and_the_sums(start, bench, capsys):
    report = bench(start().url)
    figures, waits = report["task"]["results"][0]["figures"], [turn["first_token_s"] for turn in turns_of(report)]
    assert (report["results"], report["task"]["is_shortened"]) == ([], False)
    assert tuple(turn["added_tokens"] for turn in figures["turns"]) == Task().added
    assert figures["waits_s"]["median"] == pytest.approx(sum(wait["median"] for wait in waits[1:]))
    turns, sums = (
        [[cell.strip() for cell in row.split("|")[2:-1]] for row in table.splitlines()[2:]]
        for table in capsys.readouterr().out.split("\n\n")
    )
    assert (len(turns), turns[1]) == (13, ["2", "60", "12,062", "12,002", f"{waits[1]['median']:.3f}"])
    assert sums == [[f"{figures['waits_s']['median']:.3f}", f"{figures['total_s']['median']:.2f}"]]


@pytest.mark.parametrize(
    ("offers", "replies", "computed_again", "note"),
    [
        ({"tokenize": digits}, "token_ids", 0, None),
        ({"token_ids": "ignored", "tokenize": digits}, "tokenized_text", 0, "tokenized again"),
        ({"token_ids": "refused", "tokenize": lambda text: digits(text * 50)}, "tokenized_text", 0, "tokenized again"),
        ({"token_ids": "ignored", "tokenize": lambda text: digits(text[0])}, "tokenized_text", 1, "tokenized again"),
        ({"token_ids": "refused"}, "filler", 2, "filler"),
    ],
)
def test_replies_join_the_conversation_as_well_as_the_server_allows(
    start, bench, capsys, offers, replies, computed_again, note
):
    report = bench(start(**offers).url)
    later, output = turns_of(report)[1:], capsys.readouterr().out
    assert report["task"]["results"][0]["replies"] == replies
    assert tuple(turn["depth"] - turn["cached_tokens"] - computed_again for turn in later) == Task.tool_results
    assert note in output if note else "token ids" not in output


def test_servers_get_the_same_task_and_every_round_a_new_one(start, bench, capsys):
    long = start(listed={"max_model_len": 10**5}, reports_cached=False)
    short = start(listed={"meta": {"n_ctx": 4096}}, context=4096)
    report = bench(long.url, short.url, "--warm-ups", "1", "--repeats", "2")
    assert long.prompts[1:] == short.prompts[1:]  # The first asks what the server offers.
    assert [later[: len(earlier)] == earlier for earlier, later in pairwise(long.prompts)] == [False, *[True] * 12] * 3
    assert {turn["cached_tokens"] for turn in turns_of(report)} == {None}
    assert "The task is shortened" in capsys.readouterr().out


def test_a_context_that_is_not_listed_fails_with_a_remedy(start, bench, capsys):
    short, other = start(context=13000), start()
    failed, finished = bench(short.url, other.url, status=1)["task"]["results"]
    assert "in turn 3, at a depth of 14,564; if the context is too short, give --task-context" in failed["error"]
    assert (failed["figures"], finished["error"], capsys.readouterr().out.count("failed")) == (None, None, 1)
    assert bench(short.url, status=1)["task"]["results"][0]["figures"] is None
    assert 12980 < turns_of(bench(short.url, "--task-context", "13000"))[-1]["depth"] < 13000


def test_depths_are_timed_too_if_they_are_given(start, bench):
    report = bench(start().url, "--depth", "16", "--streams", "2")
    assert ([result["case"] for result in report["results"]], len(turns_of(report))) == (
        [{"depth": 16, "streams": 2}],
        13,
    )


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--task --depth 16", "but has 2,048"),
        ("--task --task-context 100", "but has 100"),
        ("--task-context 4K", "give --task too"),
        ("--task --streams 4", "--streams does not apply"),
        ("--task --chart chart.svg", "--chart does not apply"),
    ],
)
def test_a_task_that_cannot_run_is_refused_before_any_timing(start, capsys, line, said):
    server = start(listed={"max_model_len": 2048})
    assert main(["bench", server.url, *line.split()]) == 1
    assert (said in capsys.readouterr().err, server.prompts) == (True, [])
