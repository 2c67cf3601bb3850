"""The README's plot. It is plain SVG, so that the same figures give the same bytes on every machine."""

import math
from html import escape
from typing import Any

import scores

_WIDTH, _TOP, _ROW, _BOTTOM = 900, 44, 30, 52
_LEFT, _RIGHT = 190, 540  # of the axis
_TICKS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)
_OWN_COLOUR, _OTHER_GPUS_COLOUR = "#0072b2", "#777777"


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words, quote=False)}</text>'


def draw(compare: dict[str, Any]) -> str:
    matches = list(scores.matches(compare["suites"]))
    ratios = [1.0, *(ratio for match in matches for ratio in match.speed_ups())]
    low, high = min(ratios) / 1.05, max(ratios) * 1.05
    axis = _TOP + _ROW * len(matches)

    def place(ratio: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * math.log(ratio / low) / math.log(high / low)

    title = f"Speed-up of a whole MoE layer over vLLM {compare['vllm']}, on one {compare['gpu']}"
    legend = "A dot is one layer at one batch size, and a bar their geometric mean. Grey: back ends for other GPUs."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {axis + _BOTTOM}" width="{_WIDTH}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(_WIDTH / 2, 24, title, 'text-anchor="middle" font-size="16"'),
        _text(_WIDTH / 2, axis + 42, legend, 'text-anchor="middle"'),
    ]
    for tick in (tick for tick in _TICKS if low < tick < high):
        parts.append(f'<path d="M{place(tick):.1f} {_TOP}V{axis}" stroke="{"black" if tick == 1 else "#dddddd"}"/>')
        parts.append(_text(place(tick), axis + 17, f"{tick}x", 'text-anchor="middle"'))
    for row, match in enumerate(matches):
        y, colour = _TOP + _ROW * (row + 0.5), _OWN_COLOUR if match.is_native else _OTHER_GPUS_COLOUR
        bar = f"M{place(1):.1f} {y}H{place(match.speed_up):.1f}"
        dots = "".join(f"M{place(ratio):.1f} {y}h0.1" for ratio in match.speed_ups())
        parts += [
            _text(_LEFT - 10, y + 4, f"{match.format}, {match.kernels}", 'text-anchor="end"'),
            f'<path d="{bar}" stroke="{colour}" stroke-width="20" opacity="0.35"/>',
            f'<path d="{dots}" stroke="{colour}" stroke-width="4" stroke-linecap="round"/>',
            _text(_RIGHT + 10, y + 4, f"{match.speed_up:.2f}x", 'font-weight="bold"'),
            _text(_RIGHT + 60, y + 4, ", ".join(match.peers)),
        ]
    return "\n".join([*parts, "</svg>\n"])
