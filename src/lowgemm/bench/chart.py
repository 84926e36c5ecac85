"""Charts, as SVG: a bar for each job's speed-up, and whole models by speed and error."""

from __future__ import annotations

import math
from collections.abc import Iterator
from html import escape

_WIDTH, _LEFT, _TOP, _ROW = 640, 100, 40, 22


def speed_ups(title: str, ratios: dict[str, float]) -> str:
    unit = (_WIDTH - _LEFT - 60) / max([*ratios.values(), 2])
    bottom = _TOP + _ROW * len(ratios)
    parts = [
        f'<text x="10" y="22" font-weight="bold">{escape(title)}</text>',
    ]
    for number, (job, ratio) in enumerate(sorted(ratios.items(), key=lambda item: -item[1])):
        y, length = _TOP + _ROW * number, ratio * unit
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(job)}</text>',
            f'<rect x="{_LEFT}" y="{y + 2}" width="{length:.0f}" '
            f'height="{_ROW - 6}" fill="#3b78b4"/>',
            f'<text x="{_LEFT + length + 6:.0f}" y="{y + 14}">{ratio:.2f}x</text>',
        ]
    level = f"{_LEFT + unit:.0f}"
    parts += [
        f'<path d="M{level} {_TOP}V{bottom + 4}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{level}" y="{bottom + 18}" text-anchor="middle">the fastest peer</text>',
    ]
    return _document(_WIDTH, bottom + 28, parts)


_PANEL, _COLUMNS, _MARGIN = 170, 4, 50
_ERRORS = (-5, 0)  # powers of ten; a smaller error is drawn at the least
_COLOURS = {
    "lowgemm": "#d62728",
    "OpenVINO": "#1f77b4",
    "onnxruntime": "#9467bd",
    "CTranslate2": "#2ca02c",
    "llama.cpp": "#ff9f1c",
    "torch": "#7f7f7f",
}


def speed_and_error(title: str, cases: dict[str, dict[str, dict[str, float]]]) -> str:
    """A panel for each case, and in it a point for each runtime. Lower right is better."""
    heading = f"{title}: speed over torch's float32 (across) and error (up)"
    parts = [f'<text x="10" y="22" font-weight="bold">{escape(heading)}</text>']
    for number, (name, colour) in enumerate(_COLOURS.items()):
        parts += [
            f'<text x="{_MARGIN + 115 * number}" y="44" fill="{colour}">&#9679; {name}</text>'
        ]
    for number, (case, runtimes) in enumerate(cases.items()):
        row, column = divmod(number, _COLUMNS)
        place = _MARGIN + column * (_PANEL + 10), 75 + row * (_PANEL + 10)
        parts += [f'<g transform="translate{place}">', *_panel(case, runtimes, not column), "</g>"]
    height = 75 + -(-len(cases) // _COLUMNS) * (_PANEL + 10) - 15
    return _document(_MARGIN + _COLUMNS * (_PANEL + 10), height, parts)


def _panel(case: str, runtimes: dict[str, dict[str, float]], has_scale: bool) -> Iterator[str]:
    speeds = {name: runtimes["torch"]["seconds"] / x["seconds"] for name, x in runtimes.items()}
    most, height = math.floor(max(speeds.values())) + 1, _PANEL - 40

    def up(power: float) -> float:
        return (height - 16) * (_ERRORS[1] - power) / (_ERRORS[1] - _ERRORS[0]) + 8

    yield f'<text y="-6">{escape(case)}</text>'
    yield f'<rect width="{_PANEL}" height="{height}" fill="#f4f4f4"/>'
    for tick in range(1, most, -(-most // 6)):
        across = _PANEL * tick // most
        yield f'<text x="{across}" y="{height + 14}" text-anchor="middle">{tick}x</text>'
    for power, label in ((-5, "0"), (-3, "0.001"), (-1, "0.1")) if has_scale else ():
        yield f'<text x="-5" y="{up(power) + 4:.0f}" text-anchor="end">{label}</text>'
    for name, speed in speeds.items():
        colour = _COLOURS[name.replace(",", " ").split()[0]]
        x = _PANEL * speed / most
        y = up(math.log10(max(runtimes[name]["error"], 10.0 ** _ERRORS[0])))
        fill = "white" if "," in name else colour  # other widths of ours are hollow
        yield (
            f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{fill}" stroke="{colour}" '
            f'stroke-width="2"><title>{escape(name)}</title></circle>'
        )


def _document(width: int, height: int, parts: list[str]) -> str:
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
