"""Taking turns, and printing tables."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle

Figures = dict[str, float]


def in_turns(contenders: Mapping[str, Callable[[int], Figures]], rounds: int) -> dict[str, Figures]:
    """Each one's medians. They take turns, and get the round's number, so that a noisy minute hits them all."""
    orders = cycle([list(contenders), list(reversed(list(contenders)))])
    runs = [{name: contenders[name](number) for name in next(orders)} for number in range(rounds)]
    return {
        name: {key: statistics.median(run[name][key] for run in runs) for key in runs[0][name]} for name in contenders
    }


def print_table(title: str, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    def cell(value: object) -> str:
        return str(value) if not isinstance(value, float) else f"{value:,.0f}" if abs(value) >= 20 else f"{value:.3g}"

    lines = [header, ["---"] * len(header), *([cell(value) for value in row] for row in rows)]
    print(f"\n## {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def print_figures(title: str, results: dict[str, Figures]) -> None:
    keys = list(next(iter(results.values())))
    print_table(title, ["", *keys], ([name, *(figures[key] for key in keys)] for name, figures in results.items()))
