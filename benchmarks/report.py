"""Runs contenders in turns, prints their figures as tables, and writes those into the docs."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

Figures = dict[str, float]


def in_turns(contenders: Mapping[str, Callable[[int], Figures]], rounds: int) -> dict[str, Figures]:
    """Returns the median of each contender's figures over the rounds.

    They take turns, so that a noisy minute hits them all, and each is given the round's number.
    """
    runs: dict[str, list[Figures]] = {name: [] for name in contenders}
    order = list(contenders)
    for number in range(rounds):
        for name in order:
            runs[name].append(contenders[name](number))
        order.reverse()
    return {name: _medians(figures) for name, figures in runs.items()}


def _medians(runs: list[Figures]) -> Figures:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def print_table(title: str, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints a table in Markdown."""
    lines = [header, ["---"] * len(header)]
    for row in rows:
        lines.append([_cell(value) for value in row])
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    print(f"\n**{title}**\n\n{table}", flush=True)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 20 else f"{value:.3g}"


def times(ratio: float) -> str:
    """Returns a table's cell for a lead."""
    return f"**{ratio:.2f} x**"


def print_figures(title: str, results: dict[str, Figures]) -> None:
    """Prints a table with a row for each contender, and a column for each of the first one's figures."""
    keys = list(next(iter(results.values())))
    print_table(title, ["", *keys], ([name, *(figures[key] for key in keys)] for name, figures in results.items()))


def write_into(page: Path, section: str, text: str) -> None:
    """Replaces what a Markdown page has between a section's two comments. A page without them stays as it is."""
    opening, closing = f"<!-- {section} -->", f"<!-- /{section} -->"
    before, found, rest = page.read_text().partition(opening)
    if found:
        _, after = rest.split(closing)
        page.write_text(f"{before}{opening}\n{text.strip()}\n{closing}{after}")
