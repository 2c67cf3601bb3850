"""Draw the README's plot, docs/speed.svg, from the tables in docs/performance.md. It needs no GPU."""

import re
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
KINDS = {
    "`sm90`, FP8": ("FP8 activations", "the fastest of vLLM's kernels", "#0072b2"),
    "`sm90`, weight-only": ("weight-only", "the fastest of vLLM's kernels", "#d55e00"),
    "`sm80`": ("the A100's kernel, on the H100", "Marlin", "#009e73"),
    "`triton`": ("the Triton kernel, on the H100", "vLLM's Triton kernel", "#777777"),
}


class Row(NamedTuple):
    backend: str
    weights: str
    mean: float
    ratios: list[float]


def sections(text: str, marker: str) -> dict[str, str]:
    _, *parts = re.split(rf"^{marker} (.*)$", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def read_rows() -> list[Row]:
    page, rows, backend = sections((DOCS / "performance.md").read_text(), "##"), [], ""
    for named, weights, mean in re.findall(r"^\|(.*?)\| (`\w+`) \|.*?\| ([\d.]+)x", page["Summary"], re.MULTILINE):
        backend = named.strip() or backend
        table = sections(page[backend], "###").get(weights, page[backend])
        ratios = [int(theirs) / int(ours) for ours, theirs in re.findall(r"(\d+) / (\d+)", table)]
        rows.append(Row(backend, weights.strip("`"), float(mean), ratios))
    return rows


def main() -> None:
    rows = read_rows()
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        _, peer, colour = KINDS[row.backend]
        axes.barh(place, row.mean - 1, left=1, height=0.7, color=colour, alpha=0.35, lw=0)
        axes.plot(row.ratios, [place] * len(row.ratios), ".", color=colour, ms=4)
        beside = axes.get_yaxis_transform()
        axes.text(1.02, place, f"{row.mean:.2f}x", transform=beside, va="center", weight="bold")
        axes.text(1.15, place, peer, transform=beside, va="center", size=9)
    axes.set_yticks(range(len(rows)), [f"{row.weights}, {KINDS[row.backend][0]}" for row in rows], size=9)
    axes.invert_yaxis()
    axes.axvline(1, color="black", lw=0.8)
    axes.set_xscale("log")
    axes.set_xticks([1, 1.25, 1.5, 2, 3], ["1x", "1.25x", "1.5x", "2x", "3x"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Bars are geometric means. Each dot is one layer at one batch size", size=9)
    figure.suptitle("Speed-up of a whole MoE layer over vLLM 0.35, on an H100, at 1 to 8192 tokens", size=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # the same figures give the same file
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
