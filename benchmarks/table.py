"""Rows as text, and the table of docs/performance.md."""

import math
import re
import statistics

HEADINGS = ["Benchmark", "What", "Orchestra", "Beside", "Its figure", "Ratio"]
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


def cells(row):
    """Our figure, the peer, its figure and the ratio."""
    ratio = "" if row.ratio is None else f"{number(row.ratio)}×"
    return [figure(row.ours, row.unit), row.beside, figure(row.theirs, row.unit), ratio]


def sentence(row):
    """A row for the terminal, with its target."""
    ours, beside, theirs, ratio = cells(row)
    verdict = {True: "holds", False: "MISSED", None: ""}[row.holds]
    text = f"  {verdict:6}  {row.what}: {ours}"
    if beside:
        text += f"\n{'':10}beside {beside}: {theirs}; ratio {ratio}"
    if row.target:
        unit = "×" if row.theirs else f" {row.unit}"
        text += f"; target {row.target.sign} {row.target.bound:g}{unit}".rstrip()
    return text


def recorded(page):
    """The cells of the page's table, by each row's title and then by heading."""
    lines = (line[2:-2].split(" | ") for line in _find(page)[1].splitlines())
    rows = ([text.replace("\\|", "|") for text in line] for line in lines)
    return {row[1]: dict(zip(HEADINGS, row, strict=True)) for row in rows}


def rewritten(page, figures, results):
    """`page` with a row for each of `figures`: from `results` if it has one, or as it was."""
    old, lines = recorded(page), []
    for one in figures:
        if one.benchmark in results:
            row = one.pick(results[one.benchmark])
            lines.append(_line([f"`{one.benchmark}`", one.title, *cells(row)]))
        elif one.title in old:
            lines.append(_line(old[one.title].values()))
    table = _find(page)
    return page[: table.start(1)] + "".join(lines) + page[table.end(1) :]


def _find(page):
    if not (table := _TABLE.search(page)):
        raise ValueError(f"it has no table that begins with | {' | '.join(HEADINGS)} |")
    return table


def _line(texts):
    return "| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |\n"
