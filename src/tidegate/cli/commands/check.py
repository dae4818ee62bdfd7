"""`tidegate check`. The report is one block of Markdown, to be pasted into a bug report as it is."""

import platform
from collections import Counter

from tidegate import __version__
from tidegate.cli.flags import Parser, sequence_length
from tidegate.cli.remote import add_server_flags, endpoint_from, is_local
from tidegate.client.checks import ANSWER_TOKENS, Verdict, run_checks
from tidegate.client.endpoint import Endpoint, ServerError
from tidegate.client.terminal import printable
from tidegate.engine.backends.diagnostics import Finding, diagnose_machine

RECALL_TOKENS = 16384  # This is long enough to need more than one prefill chunk.


def main(arguments: list[str]) -> int:
    parser = Parser(
        "check",
        "Tests a running server's model on questions with known answers, which a good model gets right. "
        "It runs no generated code.",
        "[URL]",
    )
    add_server_flags(parser)
    parser.add_argument(
        "--recall-tokens",
        type=sequence_length,
        metavar="N",
        help=f"the recall test's prompt length (default: {RECALL_TOKENS}, or what the context holds)",
    )
    parser.add_argument(
        "--machine", action="store_true", help="check only that this machine can use its GPU, without a server"
    )
    given = vars(parser.parse_args(arguments))
    if given.get("machine"):
        findings = diagnose_machine()
        _print_block([_client_line(), *_machine_lines(findings)])
        return int(any(finding.fix for finding in findings))
    endpoint = endpoint_from(given)
    # This machine is described only if the server runs on it, and its problems do not affect the exit status.
    machine = _machine_lines(diagnose_machine()) if is_local(endpoint.url) else []
    try:
        heading = [_client_line(), *machine, *_server_lines(endpoint)]
    except ServerError:
        if machine:
            _print_block([_client_line(), *machine])
        raise
    verdicts: Counter[Verdict] = Counter()
    print("```text", *map(_one_line, heading), "", sep="\n", flush=True)
    for name, finding in run_checks(endpoint, given.get("recall_tokens") or _recall_tokens(endpoint)):
        verdicts[finding.verdict] += 1
        print(f"{finding.verdict.value}  {name:<14} {_one_line(finding.detail)}", flush=True)
    print(f"\n{verdicts[Verdict.PASS]} passed, {verdicts[Verdict.FAIL]} failed\n```")
    return int(verdicts[Verdict.FAIL] > 0)


def _client_line() -> str:
    return f"client   tidegate {__version__}, Python {platform.python_version()}, {platform.platform()}"


def _machine_lines(findings: list[Finding]) -> list[str]:
    lines = [f"{finding.topic:<8} {'PROBLEM: ' if finding.fix else ''}{finding}" for finding in findings]
    return lines or ["GPU      none found, so a server on this machine runs on the CPU"]


def _print_block(lines: list[str]) -> None:
    print("```text", *map(_one_line, lines), "```", sep="\n", flush=True)


def _server_lines(endpoint: Endpoint) -> list[str]:
    status = endpoint.get("/status") if endpoint.is_tidegate else {}
    return [
        f"server   {endpoint.model_entry.get('owned_by', 'unnamed')} {status.get('version', '')}",
        f"model    {endpoint.model_entry['id']}",
        *status.get("plan", []),
    ]


def _recall_tokens(endpoint: Endpoint) -> int:
    context = endpoint.context
    return RECALL_TOKENS if context is None else min(RECALL_TOKENS, max(context - 2 * ANSWER_TOKENS, context // 2))


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").rstrip()
