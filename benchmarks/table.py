"""Rows as text, and the table of docs/performance.md."""

import math
import re
import statistics

HEADINGS = ["Benchmark", "What", "Orchestra", "Beside", "Its figure", "Ratio", "Target", "Holds"]
_TABLE = re.compile(r"^\| Benchmark \| What \|.*\n\|[-|]+\n((?:\|.*\n)*)", re.MULTILINE)


def number(value):
    """Three significant digits, and no exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}"


def figure(values, unit):
    if not values:
        return ""
    low, high = number(min(values)), number(max(values))
    spread = f" ({low} to {high})" if low != high else ""
    return f"{number(statistics.median(values))} {unit}".strip() + spread


def cells(benchmark, row):
    target = ""
    if row.target:
        unit = "×" if row.theirs else f" {row.unit}"
        target = f"{row.target.sign} {row.target.bound:g}{unit}".strip()
    return [
        f"`{benchmark}`",
        row.what,
        figure(row.ours, row.unit),
        row.beside,
        figure(row.theirs, row.unit),
        "" if row.ratio is None else f"{number(row.ratio)}×",
        target,
        {True: "yes", False: "**no**", None: ""}[row.holds],
    ]


def sentence(row):
    """A row for the terminal."""
    _, what, ours, beside, theirs, ratio, target, _ = cells("", row)
    verdict = {True: "holds", False: "MISSED", None: ""}[row.holds]
    text = f"  {verdict:6}  {what}: {ours}"
    if beside:
        text += f"\n{'':10}beside {beside}: {theirs}; ratio {ratio}"
    return text + (f"; target {target}" if target else "")


def rewritten(page, results, order):
    """`page` with the rows of each benchmark in `results` replaced, and all others kept."""
    table = _TABLE.search(page)
    if not table:
        raise ValueError(f"it has no table that begins with | {' | '.join(HEADINGS)} |")
    lines = {name: [] for name in order}
    for line in table[1].splitlines():
        lines.setdefault(line.split("|")[1].strip(" `"), []).append(line)
    for name, rows in results.items():
        lines[name] = [_line(cells(name, row)) for row in rows]
    body = "".join(f"{line}\n" for group in lines.values() for line in group)
    return page[: table.start(1)] + body + page[table.end(1) :]


def _line(texts):
    return "| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |"
