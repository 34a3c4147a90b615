"""A benchmark's result as a row, and rows as a table or a chart."""

import math
from dataclasses import dataclass
from html import escape

# By workload, then by quantity: "seconds", "collectives", "extra_shards" and so on.
Figures = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Row:
    """One comparison: with PyTorch, as a speed-up, or else with the baseline, as a multiple of it."""

    name: str
    ours: float
    theirs: float | None = None
    baseline: float | None = None
    baseline_is: str = ""
    unit: str = "s"
    speedup_at_least: float | None = None
    multiple_at_most: float | None = None
    at_most: float | None = None
    charted: bool = True

    @property
    def speedup(self) -> float | None:
        if self.theirs is None or self.unit != "s":
            return None
        # An overhead can be lost in the noise.
        return math.inf if self.ours <= 0 else self.theirs / self.ours

    @property
    def multiple(self) -> float | None:
        return None if self.baseline is None else self.ours / self.baseline

    @property
    def met(self) -> bool | None:
        """None without a target. A figure that is missing is NaN, which meets none."""
        if self.speedup_at_least is not None:
            return self.theirs is not None and self.theirs >= self.speedup_at_least * self.ours
        if self.multiple_at_most is not None:
            return self.multiple is not None and self.multiple <= self.multiple_at_most
        return None if self.at_most is None else self.ours <= self.at_most


def typical(rounds: list[list[Row]]) -> list[Row]:
    """Each row from the round in which its ratio was the median; of two in the middle, the worse."""

    def badness(row: Row) -> float:
        value = -row.speedup if row.speedup is not None else row.ours if row.multiple is None else row.multiple
        return math.inf if math.isnan(value) else value

    return [sorted(rows, key=badness)[len(rows) // 2] for rows in zip(*rounds, strict=True)]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def quantity(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if math.isnan(value):
        return "missing"
    scales = {"s": [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")], "B": [(2.0**20, "MiB")]}.get(unit, [(1.0, unit)])
    scale, name = next((it for it in scales if abs(value) >= it[0]), scales[-1])
    return f"{number(value / scale)} {name}".strip()


def cells(row: Row) -> list[str]:
    ratio = target = ""
    if row.speedup is not None:
        ratio = f"{number(row.speedup)} x as fast"
    elif row.multiple is not None:
        ratio = f"{number(row.multiple)} x baseline"
    if row.speedup_at_least is not None:
        target = f">= {row.speedup_at_least:g}"
    elif row.multiple_at_most is not None:
        target = f"<= {row.multiple_at_most:g}"
    elif row.at_most is not None:
        target = f"<= {quantity(row.at_most, row.unit)}"
    ours, theirs, baseline = (quantity(value, row.unit) for value in (row.ours, row.theirs, row.baseline))
    baseline += f" ({row.baseline_is})" * bool(row.baseline_is)
    return [row.name, ours, theirs, baseline, ratio, target, {True: "met", False: "MISSED", None: ""}[row.met]]


def table(rows: list[Row], targets: bool = False) -> str:
    """A Markdown table, without the columns that no row fills."""
    header = ["Workload", "Ours", "PyTorch", "Baseline", "Ratio", "Target", "Result"]
    columns = list(zip(header, *map(cells, rows), strict=True))
    filled = [column for column in (columns if targets else columns[:-2]) if any(column[1:])]
    widths = [max(map(len, column)) for column in filled]
    lines = list(zip(*filled, strict=True))
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def misses(rows: list[Row]) -> list[str]:
    return [row.name for row in rows if row.met is False]


def chart(rows: list[Row]) -> str:
    """An SVG of the speed-ups over PyTorch, on a logarithmic axis."""
    bars = [(row, row.speedup) for row in rows if row.charted and row.speedup and 0 < row.speedup < math.inf]
    marks = [1, *(speedup for _, speedup in bars)]
    first, last = math.floor(math.log10(min(marks))), math.floor(math.log10(max(marks))) + 1
    left, right, top, pitch = 230, 640, 62, 24
    bottom = top + pitch * len(bars)

    def x(speedup: float) -> int:
        return round(left + (right - left) * (math.log10(speedup) - first) / (last - first))

    def text(x: int, y: int, words: str, anchor: str = "start", style: str = 'fill="#222"') -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {style}>{escape(words)}</text>'

    parts = [
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(12, 24, "Times as fast as PyTorch", style='font-size="16" font-weight="bold"'),
        text(12, 44, "Medians on the same two cores.", style='fill="#666"'),
    ]
    for power in range(first, last + 1):
        parts.append(f'<path d="M{x(10**power)} {top}V{bottom}" stroke="#ddd"/>')
        parts.append(text(x(10**power), bottom + 18, f"{number(10**power)} x", "middle", 'fill="#666"'))
    for index, (row, speedup) in enumerate(bars):
        y = top + pitch * index + pitch // 2
        parts.append(f'<path d="M{x(1)} {y}H{x(speedup)}" stroke="#4c8fc7" stroke-width="15"/>')
        parts.append(text(left - 8, y + 4, row.name, "end"))
        parts.append(text(x(max(speedup, 1)) + 6, y + 4, f"{number(speedup)} x"))
        times = f"{quantity(row.ours, row.unit)} against {quantity(row.theirs, row.unit)}"
        parts.append(text(868, y + 4, times, "end", 'fill="#666"'))
    size = f'width="880" height="{bottom + 30}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
