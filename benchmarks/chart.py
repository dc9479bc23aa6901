"""The chart of docs/performance.md, drawn from that page's table."""

import math
from html import escape

from benchmarks.table import number, recorded

_WIDTH, _TOP, _PITCH, _LEFT, _RIGHT = 760, 34, 40, 410, 700
_STYLE = "text{font:14px sans-serif;fill:#1f2328}.peer{font-size:12px;fill:#59636e}"


def drawn(page, figures):
    """An SVG of how many times better than its peer each charted figure is, on a log scale."""
    table, bars = recorded(page), []
    for figure in figures:
        if figure.charted and (cells := table.get(figure.title)):
            ratio = float(cells["Ratio"].rstrip("×").replace(",", ""))
            bars.append((cells, 1 / ratio if figure.lower_is_better else ratio))
    logs = [math.log(gain) for _, gain in bars]
    low, high = min([-0.5, *logs]), max([0.5, *logs])
    height = _TOP + _PITCH * len(bars) + 6

    def x(log):
        return _LEFT + (_RIGHT - _LEFT) * (log - low) / (high - low)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}">',
        f'<style>{_STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
        _text(x(0) - 8, 20, "← the peer is faster", 'text-anchor="end"'),
        _text(x(0) + 8, 20, "Orchestra is faster →"),
    ]
    for place, ((cells, gain), log) in enumerate(zip(bars, logs, strict=True)):
        y, (start, end) = _TOP + _PITCH * place, sorted([x(0), x(log)])
        parts += [
            _text(10, y + 14, cells["What"]),
            _text(10, y + 30, f"beside: {cells['Beside']}", 'class="peer"'),
            f'<rect x="{start:.0f}" y="{y + 6}" width="{end - start:.0f}" height="20" '
            f'fill="{"#0072b2" if gain >= 1 else "#d55e00"}"/>',
            _text(end + 6, y + 21, f"{number(gain)}×"),
        ]
    parts.append(f'<path d="M{x(0):.0f} 6V{height - 6}" stroke="#59636e"/></svg>\n')
    return "\n".join(parts)


def _text(x, y, words, attributes=""):
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words.replace("`", ""))}</text>'
