"""A benchmark's results as Markdown tables, aligned so that they read as well in a terminal."""

from collections.abc import Iterable

from tidegate.client.figures import GAP_PERCENTILES, Figure, Result, TaskResult, Turn

HEADINGS = (
    "Server",
    "Depth",
    "Concurrency",
    "TTFT, s",
    "Prefill, tok/s",
    "Of bound",
    "Decode, tok/s",
    "Of bound",
    "Total, tok/s",
    f"ITL p{'/'.join(map(str, GAP_PERCENTILES))}, ms",
)
TURN_HEADINGS = ("Server", "Turn", "Added", "Depth", "Cached", "TTFT, s")
TASK_HEADINGS = ("Server", "Sum of waits, s", "Whole task, s")


def table(results: list[Result]) -> str:
    return _markdown(HEADINGS, map(_row, results))


def task_tables(results: list[TaskResult]) -> str:
    """Returns a table of the turns, if any server finished the task, and one of the sums."""
    turns = [(result.server, result.figures.turns) for result in results if result.figures]
    count = len(turns[0][1]) if turns else 0
    rows = [_turn_row(server, index + 1, each[index]) for index in range(count) for server, each in turns]
    sums = _markdown(TASK_HEADINGS, map(_task_row, results))
    return f"{_markdown(TURN_HEADINGS, rows)}\n\n{sums}" if rows else sums


def _markdown(headings: tuple[str, ...], rows: Iterable[list[str]]) -> str:
    """Returns the table, without any column that is empty."""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    justified = []
    for index, (heading, *cells) in enumerate(columns):
        width = max(map(len, (heading, *cells)))
        rule, justify = ("-" * width, str.ljust) if index == 0 else ("-" * (width - 1) + ":", str.rjust)
        justified.append([justify(cell, width) for cell in (heading, rule, *cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*justified, strict=True))


def _row(result: Result) -> list[str]:
    figures, ceiling = result.figures, result.ceiling
    case = [result.server, f"{result.case.depth:,}", str(result.case.streams)]
    if figures is None:
        return [*case, "failed", *[""] * (len(HEADINGS) - len(case) - 1)]
    return [
        *case,
        _with_spread(figures.first_token_s, ".3f"),
        _with_spread(figures.prefill, ",.0f"),
        f"{figures.prefill.median / ceiling.prefill:.0%}" if ceiling else "",
        _with_spread(figures.decode, ",.1f") if figures.decode else "",
        f"{figures.decode.median / ceiling.decode:.0%}" if figures.decode and ceiling else "",
        _with_spread(figures.total, ",.1f") if result.case.streams > 1 else "",
        " / ".join(f"{gap:.1f}" for gap in figures.gaps_ms.values()),
    ]


def _turn_row(server: str, number: int, turn: Turn) -> list[str]:
    cached = "" if turn.cached_tokens is None else f"{turn.cached_tokens:,}"
    sizes = [f"{turn.added_tokens:,}", f"{turn.depth:,}", cached]
    return [server, str(number), *sizes, _with_spread(turn.first_token_s, ".3f")]


def _task_row(result: TaskResult) -> list[str]:
    if result.figures is None:
        return [result.server, "failed", ""]
    return [result.server, _with_spread(result.figures.waits_s, ".3f"), _with_spread(result.figures.total_s, ".2f")]


def _with_spread(figure: Figure, form: str) -> str:
    return format(figure.median, form) + (f" ±{figure.spread:.0%}" if figure.minimum < figure.maximum else "")
