"""One figure over the steps, in bounded memory."""

from dataclasses import dataclass
from typing import NamedTuple

MOST_SPANS = 1000


class Point(NamedTuple):
    step: float
    time: float
    value: float


@dataclass(slots=True)
class _Span:
    lowest: Point
    highest: Point
    steps: float
    times: float
    values: float
    count: int

    def absorb(self, other: "_Span") -> None:
        if other.lowest.value < self.lowest.value:
            self.lowest = other.lowest
        if other.highest.value > self.highest.value:
            self.highest = other.highest
        self.steps += other.steps
        self.times += other.times
        self.values += other.values
        self.count += other.count


class Curve:
    """Steps are cut into equal spans, each of which keeps its mean and both of its extremes.

    So no thinning hides a spike. When there are too many spans, neighbours merge.
    """

    def __init__(self, first: Point) -> None:
        self.first = first
        self._last: tuple[float, float, float] = first
        self._width = 1
        self._spans: dict[float, _Span] = {}
        self.add(*first)

    def add(self, step: float, time: float, value: float) -> None:
        """It is called millions of times, so the usual case makes no object."""
        self._last = step, time, value
        span = self._spans.get(step // self._width)
        if span and span.lowest.value <= value <= span.highest.value:
            span.steps += step
            span.times += time
            span.values += value
            span.count += 1
        else:
            self._merge(_Span(self.last, self.last, step, time, value, 1))
            self.thin(MOST_SPANS)

    def thin(self, most_spans: int) -> None:
        while len(self._spans) > most_spans:
            spans, self._spans = self._spans, {}
            self._width *= 2
            for span in spans.values():
                self._merge(span)

    @property
    def last(self) -> Point:
        return Point(*self._last)

    @property
    def lowest(self) -> Point:
        return min((span.lowest for span in self._spans.values()), key=lambda point: point.value)

    def extremes(self) -> list[Point]:
        """Real records, in order: all of them while they are few."""
        kept = {point for span in self._spans.values() for point in (span.lowest, span.highest)}
        return sorted({self.first, self.last, *kept})

    def means(self) -> list[Point]:
        return [
            Point(span.steps / span.count, span.times / span.count, span.values / span.count)
            for span in self._spans.values()
        ]

    def _merge(self, span: _Span) -> None:
        key = span.lowest.step // self._width
        if key in self._spans:
            self._spans[key].absorb(span)
        else:
            self._spans[key] = span
