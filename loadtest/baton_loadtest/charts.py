"""Line charts as inline SVG, so that a report needs no script and no network."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from baton_loadtest.figures import number

WIDTH, HEIGHT = 480, 270
LEFT, RIGHT, TOP, BOTTOM = 66, 452, 18, 226
COLOURS = 6  # the style sheet has this many


@dataclass(frozen=True)
class Line:
    index: int  # of its run, which picks the colour
    name: str
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    ticks: Sequence[float]  # the first and the last are its ends
    label: Callable[[float], str] = number
    warp: Callable[[float], float] = float

    def place(self, value: float, start: float, end: float) -> float:
        low, high = self.warp(self.ticks[0]), self.warp(self.ticks[-1])
        return round(start + (end - start) * (self.warp(value) - low) / (high - low), 1)


# Stretched towards the tail, which is where SLOs are.
PERCENTILE_AXIS = Axis(
    (0, 50, 90, 99, 99.9), "p{:g}".format, lambda p: -math.log(max(100 - p, 0.1))
)


def axis_for(values: Sequence[float], label: Callable[[float], str] = number) -> Axis:
    """From zero to a round number, in at most five round steps."""
    most = max(max(values, default=0), 1e-6)
    power = 10 ** math.floor(math.log10(most / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if most <= 5 * power * factor)
    return Axis([step * n for n in range(math.ceil(most / step) + 1)], label)


def chart(
    title: str,
    lines: Sequence[Line],
    x_title: str,
    y_label: Callable[[float], str] = number,
    x: Axis | None = None,
    limits: Sequence[tuple[str, float]] = (),
) -> str:
    points = [point for line in lines for point in line.points]
    if not points:
        return ""
    x = x or axis_for([point[0] for point in points])
    heights = [point[1] for point in points]
    # A limit far above the lines would flatten them.
    limits = [(name, limit) for name, limit in limits if limit < 4 * max(heights)]
    y = axis_for(heights + [limit for _, limit in limits], y_label)
    parts = []
    for tick in y.ticks:
        at = y.place(tick, BOTTOM, TOP)
        parts.append(f'<path class="grid" d="M{LEFT} {at}H{RIGHT}"/>')
        parts.append(_text(LEFT - 8, at + 4, y.label(tick) if tick else "0", "end"))
    for tick in x.ticks:
        at = x.place(tick, LEFT, RIGHT)
        parts.append(f'<path class="grid" d="M{at} {BOTTOM}v5"/>')
        parts.append(_text(at, BOTTOM + 19, x.label(tick), "middle"))
    parts.append(_text((LEFT + RIGHT) / 2, HEIGHT - 5, x_title, "middle"))
    for name, limit in limits:
        at = y.place(limit, BOTTOM, TOP)
        parts.append(f'<path class="limit" d="M{LEFT} {at}H{RIGHT}"/>')
        parts.append(_text(LEFT + 4, at - 4, name, "start"))
    parts += [_line(line, x, y) for line in lines]
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg></figure>"
    )


def _line(line: Line, x: Axis, y: Axis) -> str:
    places = [(x.place(a, LEFT, RIGHT), y.place(b, BOTTOM, TOP)) for a, b in line.points]
    radius = 2.5 if len(places) < 25 else 1.5
    dots = "".join(
        f'<circle cx="{left}" cy="{top}" r="{radius}">'
        f"<title>{escape(f'{line.name}: {y.label(b)} at {x.label(a)}')}</title></circle>"
        for (left, top), (a, b) in zip(places, line.points, strict=True)
    )
    path = " ".join(f"{left},{top}" for left, top in places)
    return f'<g class="run{line.index % COLOURS}"><polyline points="{path}"/>{dots}</g>'


def _text(left: float, top: float, text: str, anchor: str) -> str:
    return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{escape(text)}</text>'
