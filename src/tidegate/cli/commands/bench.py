"""`tidegate bench`. The tables go to standard output, and progress to standard error."""

import argparse
import itertools
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tidegate import __version__
from tidegate.cli.flags import Parser, sequence_length, settings_from
from tidegate.cli.remote import add_server_flags, endpoints_from, is_local
from tidegate.cli.roofline import ceilings_for
from tidegate.client.chart import chart
from tidegate.client.endpoint import Endpoint, Json
from tidegate.client.figures import Case, Ceiling, Result, TaskResult
from tidegate.client.prompts import PROMPTS
from tidegate.client.submission import describe_result, describe_server
from tidegate.client.table import table, task_tables
from tidegate.client.task import Replies, Task, measure_task
from tidegate.client.terminal import printable
from tidegate.client.timing import Workload, measure
from tidegate.config.parsers import number
from tidegate.errors import TidegateError
from tidegate.kernels.layout import KvType
from tidegate.planning.presets import presets

DEFAULT_DEPTHS = (512, 8192)
MAX_STREAMS = 1024  # Each stream takes a thread and a socket.
DEPTH_FLAGS = ("streams", "model", "hardware", "chart", "localmaxxing")  # These do not apply to the task.
REPLY_NOTES: dict[str, str] = {
    Replies.TOKENIZED_TEXT: "returns no token ids, so its replies were tokenized again, and may have missed its cache",
    Replies.FILLER: "returns no token ids and has no /tokenize, so each turn also computed filler in place of a reply",
}


def main(arguments: list[str]) -> int:
    given = vars(_parser().parse_args(arguments))
    endpoints, workload = endpoints_from(given), settings_from(Workload, given)
    cases = _cases(given)
    # Every mistake in the flags is reported before the timing starts, because that takes long.
    ceilings = _ceilings(cases, workload, given)
    for endpoint in endpoints:
        _say(f"{endpoint.label} serves {endpoint.model_entry['id']}")
    submission = _start_submission(endpoints, workload, given) if "localmaxxing" in given else None
    task = _fit_task(endpoints, given) if "task" in given else None

    results: list[Result] = []
    for case in cases:
        _say(f"Timing depth {case.depth:,}, streams {case.streams}")
        for result in measure(endpoints, case, workload):
            results.append(replace(result, ceiling=ceilings.get(case)))
            if result.error:
                _say(f"Failed: {result.error}")

    if results:
        print(table(results), end="\n\n" if task else "\n", flush=True)
    task_results = _run_task(endpoints, task, workload) if task else []

    if "json" in given:
        models = {endpoint.label: endpoint.model_entry["id"] for endpoint in endpoints}
        report: Json = {"version": __version__, "models": models, "workload": asdict(workload)}
        report["results"] = [asdict(result) for result in results]
        if task:
            report["task"] = asdict(task) | {"is_shortened": task.added != Task().added}
            report["task"]["results"] = [asdict(result) for result in task_results]
        _write(given["json"], json.dumps(report, indent=2))
    if "chart" in given:
        _write(given["chart"], chart(results))
    if submission and (figures := results[0].figures):
        _write(given["localmaxxing"], json.dumps(submission | describe_result(cases[0], figures, workload), indent=2))
    return int(any(result.error for result in results) or any(result.error for result in task_results))


def _cases(given: dict[str, Any]) -> list[Case]:
    if "task_context" in given and "task" not in given:
        raise TidegateError("--task-context shortens the task; give --task too")
    if "task" in given and "depth" not in given:
        if flag := next((flag for flag in DEPTH_FLAGS if flag in given), None):
            raise TidegateError(f"--{flag} does not apply to the task; leave it out, or give --depth to time both")
        return []
    depths, streams = given.get("depth", DEFAULT_DEPTHS), given.get("streams", [1])
    return list(itertools.starmap(Case, itertools.product(depths, streams)))


def _fit_task(endpoints: list[Endpoint], given: dict[str, Any]) -> Task:
    """Returns the task that fits the shortest context, so that all the servers get the same one."""
    whole = settings_from(Task, given)
    contexts = [given.get("task_context"), *(endpoint.context for endpoint in endpoints)]
    return whole.shortened_to(min(filter(None, contexts), default=whole.context))


def _run_task(endpoints: list[Endpoint], task: Task, workload: Workload) -> list[TaskResult]:
    whole = Task(new_tokens=task.new_tokens)
    if task != whole:
        print(
            f"The task is shortened to fit {task.context:,} tokens of context, since the whole one needs "
            f"{whole.context:,}. Compare it only with runs of this length.\n",
            flush=True,
        )
    results = measure_task(endpoints, task, workload, _say)
    for result in results:
        if result.error:
            _say(f"Failed: {result.error}")
    print(task_tables(results))
    for result in results:
        if result.figures and result.replies in REPLY_NOTES:
            print(f"\n{result.server} {REPLY_NOTES[result.replies]}.")
    return results


def _ceilings(cases: list[Case], workload: Workload, given: dict[str, Any]) -> dict[Case, Ceiling]:
    if ("model" in given) != ("hardware" in given):
        raise TidegateError("a bound needs the model and the hardware; give both --model and --hardware")
    if "model" not in given:
        return {}
    return ceilings_for(cases, workload.new_tokens, given["model"], given["hardware"], KvType(given["kv_cache_dtype"]))


def _start_submission(endpoints: list[Endpoint], workload: Workload, given: dict[str, Any]) -> Json:
    if len(endpoints) > 1 or not is_local(endpoints[0].url):
        raise TidegateError("a submission describes this machine's hardware; name one server, on localhost")
    if "hf_id" not in given or "quantization" not in given:
        raise TidegateError("a submission names the weights; give --hf-id and --quantization")
    if workload.new_tokens == 1:
        raise TidegateError("a submission needs a decode rate; raise --new-tokens")
    return describe_server(endpoints[0], given["hf_id"], given["quantization"])


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(f"{text}\n", encoding="utf-8")
    except OSError as error:
        raise TidegateError(f"cannot write {path} ({error.strerror}); name another file") from None
    _say(f"Wrote {path}")


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _list_of(read: Callable[[str], int]) -> Callable[[str], list[int]]:
    def numbers(text: str) -> list[int]:
        return list(dict.fromkeys(map(read, text.split(","))))

    return numbers


def _output_file(text: str) -> Path:
    if (path := Path(text)).is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError("must be a file in a folder that exists")
    return path


def _parser() -> Parser:
    parser = Parser("bench", "Benchmarks running OpenAI-compatible servers, side by side.", "[URL ...]")
    add_server_flags(parser, several=True)

    add = parser.add_argument_group("workload (each depth is timed with each number of streams)").add_argument
    add(
        "--depth",
        type=_list_of(sequence_length),
        metavar="N,N",
        help=f"the prompt lengths, in tokens (default: {','.join(map(str, DEFAULT_DEPTHS))}, or none with --task)",
    )
    add(
        "--streams",
        type=_list_of(number(int, 1, MAX_STREAMS)),
        metavar="N,N",
        help="the numbers of concurrent requests (default: 1)",
    )
    add(
        "--new-tokens",
        type=number(int, 1),
        metavar="N",
        help=f"the tokens in each reply (default: {Workload.new_tokens}, or {Task.new_tokens} in the task)",
    )
    add(
        "--warm-ups",
        type=number(int, 0),
        metavar="N",
        help=f"the untimed rounds that run first (default: {Workload.warm_ups})",
    )
    add("--repeats", type=number(int, 1), metavar="N", help=f"the timed rounds (default: {Workload.repeats})")
    add(
        "--prompts",
        choices=PROMPTS,
        help=f"what prompts are made of: Python source, or consecutive token ids (default: {Workload.prompts})",
    )
    add(
        "--temperature",
        type=number(float, 0, 100),
        metavar="X",
        help=f"the sampling temperature (default: {Workload.temperature:g})",
    )
    add("--top-k", type=number(int, 1), metavar="N", help="top-k sampling (default: the server's)")

    add = parser.add_argument_group("an agent's task (one conversation, which the prefix cache helps)").add_argument
    add(
        "--task",
        action="store_true",
        help=f"time a prompt of {Task.first_prompt:,} tokens, and then {len(Task.tool_results)} turns that each add a "
        f"tool result of {min(Task.tool_results)} to {max(Task.tool_results):,}",
    )
    add(
        "--task-context",
        type=sequence_length,
        metavar="N",
        help=f"shorten the task, which needs {Task().context:,} tokens, to fit N (default: the servers' context)",
    )

    add = parser.add_argument_group(
        "roofline (shows each speed as a percentage of the upper bound from plan)"
    ).add_argument
    add("--model", metavar="MODEL", help="the model being served, named as for plan")
    add("--hardware", type=str.lower, choices=presets(), metavar="NAME", help="the server's hardware: %(choices)s")
    add(
        "--kv-cache-dtype",
        choices=[kind.value for kind in KvType],
        default="bf16",
        help="the server's KV cache type (default: %(default)s)",
    )

    add = parser.add_argument_group("output files").add_argument
    add("--json", type=_output_file, metavar="FILE", help="write all the results as JSON")
    add("--chart", type=_output_file, metavar="FILE", help="write a bar chart as SVG")
    add(
        "--localmaxxing",
        type=_output_file,
        metavar="FILE",
        help="write the first result as a LocalMaxxing submission, without sending it",
    )
    add("--hf-id", metavar="OWNER/REPO", help="the model's name on Hugging Face, for the submission")
    add("--quantization", metavar="NAME", help="the model's quantization, such as Q4_K_M, for the submission")
    return parser
