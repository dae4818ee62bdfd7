"""`tidegate check`. The report is one block of Markdown, to be pasted into a bug report as it is."""

import platform
from collections import Counter

from tidegate import __version__
from tidegate.cli.flags import Parser, token_count
from tidegate.cli.remote import add_server_flags, endpoint_from
from tidegate.client.checks import ANSWER_TOKENS, Verdict, run_checks
from tidegate.client.endpoint import Endpoint
from tidegate.client.terminal import printable

RECALL_TOKENS = 16384  # more than one chunk of a prompt


def main(arguments: list[str]) -> int:
    parser = Parser(
        "check", "Tries a running Laguna model on questions with known answers. It runs no generated code.", "[URL]"
    )
    add_server_flags(parser)
    parser.add_argument(
        "--recall-tokens",
        type=token_count,
        metavar="N",
        help=f"length of the long prompt (default: {RECALL_TOKENS}, or what the context holds)",
    )
    given = vars(parser.parse_args(arguments))
    endpoint = endpoint_from(given)
    heading = _describe(endpoint)
    verdicts: Counter[Verdict] = Counter()
    print("```text", *map(_one_line, heading), "", sep="\n", flush=True)
    for name, finding in run_checks(endpoint, given.get("recall_tokens") or _recall_tokens(endpoint)):
        verdicts[finding.verdict] += 1
        print(f"{finding.verdict.value}  {name:<14} {_one_line(finding.detail)}", flush=True)
    print(f"\n{verdicts[Verdict.PASS]} passed, {verdicts[Verdict.FAIL]} failed\n```")
    return int(verdicts[Verdict.FAIL] > 0)


def _describe(endpoint: Endpoint) -> list[str]:
    status = endpoint.get("/status") if endpoint.is_tidegate else {}
    return [
        f"client   tidegate {__version__}, Python {platform.python_version()}, {platform.platform()}",
        f"server   {endpoint.card.get('owned_by', 'unnamed')} {status.get('version', '')}",
        f"model    {endpoint.card['id']}",
        *status.get("plan", []),
    ]


def _recall_tokens(endpoint: Endpoint) -> int:
    context = endpoint.card.get("max_model_len") or (endpoint.card.get("meta") or {}).get("n_ctx")
    return RECALL_TOKENS if context is None else min(RECALL_TOKENS, max(context - 2 * ANSWER_TOKENS, context // 2))


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").rstrip()
