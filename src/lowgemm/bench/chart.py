"""A bar chart of each job's speed-up, as SVG."""

from __future__ import annotations

from html import escape

_WIDTH, _LEFT, _TOP, _ROW = 640, 100, 40, 22


def svg(title: str, ratios: dict[str, float]) -> str:
    unit = (_WIDTH - _LEFT - 60) / max([*ratios.values(), 2])
    bottom = _TOP + _ROW * len(ratios)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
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
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
