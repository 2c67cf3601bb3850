"""The docs' tables and sentences of measurements, as Markdown, each from the JSON of one or two commands."""

import dataclasses
import statistics
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import prediction_errors
import scores
from fp8moe.benchmark.results import Crossovers
from fp8moe.formats.table import KERNEL_FORMATS

Record = dict[str, Any]
_ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
_LINEAR_TOKENS = (1, 16, 64, 256, 512, 1024, 4096)
_FEW_TOKENS, _COMMON_EXPERTS = 64, 256  # for `route`
_NEAR_CROSSOVER = 1.5


def _table(header: Sequence[object], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    first, *others = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    return "\n".join([first, "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns), *others])


def _blocks(*blocks: str) -> str:
    """Paragraphs and tables."""
    wrap = textwrap.TextWrapper(120, break_long_words=False, break_on_hyphens=False).fill
    return "\n\n".join(block if block.startswith(("|", "!")) else wrap(block) for block in blocks)


def _span(values: Iterable[float], spec: str) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, spec) for value in (ordered[0], ordered[-1])))


def _mean(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""


def _kernels(match: scores.Match) -> list[str]:
    return [f"`{match.format}`", match.kernels]


def plot(compare: Record) -> str:
    return f"![A layer's speed-up over vLLM's back ends on one {compare['gpu']}, for each format](docs/speed.svg)"


def headline(compare: Record) -> str:
    matches = [match for match in scores.matches(compare["suites"]) if match.is_native]
    means = ", ".join(f"**{match.speed_up:.2f}x** for `{match.format}` ({match.bits})" for match in matches)
    worst = min(matches, key=lambda match: min(match.speed_ups()))
    errors = {
        words: [match.largest_error for match in matches if match.bits.endswith(bits)]
        for bits, words in (("A8", "FP8"), ("A16", "16-bit"))
    }
    largest = " and ".join(f"{max(found):.3f} with {words} activations" for words, found in errors.items() if found)
    tokens = _span((point["tokens"] for match in matches for point in match.points), "d")
    return _blocks(
        f"On one {compare['gpu']}, over real layers at {tokens} tokens, the geometric mean speed-up over each point's "
        f"fastest peer in vLLM {compare['vllm']} is {means}. The worst point is {min(worst.speed_ups()):.2f}x, in "
        f"`{worst.format}`. The relative L2 error is at most {largest}."
        + " Some times [are missing](docs/performance.md#summary)."
        * any(scores.gaps(compare["suites"]))
    )


def summary(compare: Record) -> str:
    suites = compare["suites"]
    drivers = " and ".join(sorted({str(suite["driver"]) for suite in suites}))
    rate = {key: [suite["ceilings"][key] or 0 for suite in suites] for key in suites[0]["ceilings"]}
    rows = (
        [
            *(*_kernels(match), ", ".join(match.peers)),
            *(f"{ratio:.2f}x" for ratio in (match.speed_up, min(match.speed_ups()), match.over_floor)),
            f"{match.largest_error:.3f}",
        ]
        for match in scores.matches(suites)
    )
    warm = sum(not point["cold"] for suite in suites for point in suite["points"])
    return _blocks(
        f"From one {compare['gpu']} with driver {drivers}, torch {compare['torch']}, Triton {compare['triton']} and "
        f"vLLM {compare['vllm']}. It copies {_span(rate['tb_per_s'], '.2f')} TB/s, and cuBLAS reaches "
        f"{_span(rate['fp8_tflop_per_s'], '.0f')} TFLOP/s in FP8 and {_span(rate['bf16_tflop_per_s'], '.0f')} in bf16.",
        _table(["Weights", "Kernels", "Peers", "Speed-up", "Worst", "Time/floor", "Error"], rows, text_columns=3),
        *(f"- `{gap.replace('`', '')}`" for gap in scores.gaps(suites)),
        *([f"At {warm} points the weights may have been in L2."] if warm else []),
    )


def by_tokens(compare: Record) -> str:
    tokens = sorted({size for suite in compare["suites"] for size in suite["tokens"]})
    rows = (
        [" ".join(_kernels(match)), *(_mean(match.speed_ups(size)) for size in tokens)]
        for match in scores.matches(compare["suites"])
    )
    return _table(["Speed-up by tokens", *tokens], rows)


def _step_ratio(point: Record, clock: str, engine: str = "vllm") -> float:
    return float(point[clock][engine] / point[clock]["fp8moe"])


def serving_headline(record: Record) -> str:
    profiled = [point for point in record["points"] if "busy_ms" in point]
    decode, prefill = (
        _span((_step_ratio(point, "busy_ms") for point in profiled if point["phase"] == phase), ".2f")
        for phase in ("decode", "prefill")
    )
    return _blocks(
        f"In vLLM, by the GPU's busy time on {record['layers']} layers of Qwen3-30B-A3B in `{record['format']}`, the "
        f"flag makes decoding {decode} times as fast, and prefill {prefill} times."
    )


def serving(record: Record) -> str:
    engine, name = next((engine, name) for engine, name in _ENGINES.items() if engine in record["experts"])

    def cells(point: Record, clock: str) -> list[str]:
        if clock not in point:
            return ["", ""]
        return [
            f"{point[clock][engine]:.1f} / {point[clock]['fp8moe']:.1f}",
            f"{_step_ratio(point, clock, engine):.2f}x",
        ]

    rows = ([f"{p['phase']} {p['tokens']}", *cells(p, "wall_ms"), *cells(p, "busy_ms")] for p in record["points"])
    return _blocks(
        f"Milliseconds a step on one {record['gpu']}, as {name} / fp8moe, with {record['layers']} layers in "
        f"`{record['format']}`. Attention is `{record['attention_backend'] or 'auto'}`, and {name} {record[engine]} "
        f"on torch {record['torch']} chose `{record['experts'][engine]}`.",
        _table(["Tokens a step", "Wall clock", "Speed-up", "GPU busy", "Speed-up"], rows),
    )


def generate(record: Record) -> str:
    rows = (
        [
            p["path"],
            f"{p['weight_bytes'] / 1e9:.1f}",
            f"{p['eager_tokens_per_s']:.0f}",
            f"{p['graphs_tokens_per_s']:.0f}",
        ]
        for p in record["points"]
    )
    return _blocks(
        f"Tokens a second on one {record['gpu']} with transformers {record['transformers']}, for {record['layers']} "
        f"layers and a batch of {record['batch']}. fp8moe's weights are `{record['format']}`.",
        _table(["Path", "Weights, GB", "Eager", "CUDA graphs"], rows),
    )


def linear(plain: Record, quantized: Record) -> str:
    def rows(record: Record, peer: str, peer_us: Callable[[Record], float]) -> Iterable[list[str]]:
        for format in dict.fromkeys(table["format"] for table in record["tables"]):
            points = [point for table in record["tables"] if table["format"] == format for point in table["points"]]
            ratios = ([peer_us(p) / p["us"] for p in points if p["tokens"] == size] for size in _LINEAR_TOKENS)
            yield [f"`{format}` over {peer}", *map(_mean, ratios)]

    shapes = ", ".join(dict.fromkeys("x".join(map(str, table["shape"])) for table in plain["tables"]))
    return _blocks(
        f"Mean speed-up by tokens on one {plain['gpu']}, for weights of {shapes}:",
        _table(
            ["Weights", *_LINEAR_TOKENS],
            [
                *rows(plain, "bf16", lambda point: point["bf16_us"]),
                *rows(quantized, "`_scaled_mm`", lambda point: min(point["scaled_mm_us"])),
            ],
        ),
    )


def lora(record: Record) -> str:
    def cells(us: dict[str, float], suffix: str) -> list[str]:
        theirs, ours = us.get(f"vLLM{suffix}"), us.get(f"fp8moe{suffix}")
        return [f"{theirs:.1f} / {ours:.1f}", f"{theirs / ours:.2f}x"] if theirs and ours else ["", ""]

    rows = [[p["tokens"], *cells(p["us"], " LoRA"), *cells(p["us"], "")] for p in record["points"]]
    means = (f"**{mean:.2f}x**" if mean else "" for mean in (record["speed_up"], record["plain_speed_up"]))
    return _blocks(
        f"Microseconds on one {record['gpu']}, as vLLM / fp8moe, for {record['layer']} in `{record['format']}` with "
        f"{record['adapters']} adapters of rank {record['rank']}. vLLM {record['vllm']} runs "
        f"`{record['kernels']['vLLM LoRA']}`.",
        _table(
            ["Tokens", "With adapters", "Speed-up", "Without", "Speed-up"],
            [*rows, ["Mean", *(cell for mean in means for cell in ("", mean))]],
        ),
    )


def prediction(*records: Record) -> str:
    def crossover(factors: Sequence[float]) -> str:
        near = sum(factor <= _NEAR_CROSSOVER for factor in factors)
        return f"{statistics.median(factors):.2f}x / {max(factors):.2f}x; {near} of {len(factors)}"

    summaries = [prediction_errors.summarize(record) for record in records]
    names = (field.name for field in dataclasses.fields(Crossovers))
    return _table(
        ["Error: median / largest", *(record["gpu"] for record in records)],
        [
            ["Times", *(f"{each.median_error:.1%} / {each.largest_error:.0%}" for each in summaries)],
            *([f"`{name}`", *(crossover(each.factors(name)) for each in summaries)] for name in names),
        ],
    )


def route(record: Record) -> str:
    rules = [point["us"] for point in record["points"] if point["experts"] <= _COMMON_EXPERTS]
    few = (us for rule in rules for tokens, us in rule.items() if int(tokens) <= _FEW_TOKENS)
    most = max(rules[0], key=int)
    return _blocks(
        f"On one {record['gpu']}, with up to {_COMMON_EXPERTS} experts, `route` takes {_span(few, '.1f')} µs for up "
        f"to {_FEW_TOKENS} tokens, and {_span((rule[most] for rule in rules), '.1f')} µs for {most}."
    )


def quantizers(record: Record) -> str:
    def shares(points: list[Record], *kinds: str) -> str:
        return _span((point[kind]["share_of_copy_rate"] for point in points for kind in kinds if kind in point), ".0%")

    native = [point for point in record["points"] if point["format"] in KERNEL_FORMATS]
    plain = (point for point in record["points"] if point["format"] not in KERNEL_FORMATS)
    return _blocks(
        f"Quantizing a {record['dtype']} `{record['shape']}` runs at {shares(native, 'quantize', 'swizzled')} of one "
        f"{record['gpu']}'s copy rate, by format, and dequantizing at {shares(native, 'dequantize')}."
        + "".join(
            f" `{point['format']}` has no kernel, and plain torch reaches {shares([point], 'quantize', 'dequantize')}."
            for point in plain
        )
    )


def host(layer: Record, routing: Record) -> str:
    points = layer["points"]
    times = " and ".join(
        f"{_span((point['us'] for point in points if point['backend'] == backend), '.0f')} µs on `{backend}`"
        for backend in dict.fromkeys(point["backend"] for point in points)
    )
    return _blocks(
        f"Where `torch.add` takes {statistics.median(point['add_us'] for point in points):.1f} µs, `fused_moe` takes "
        f"{times}, and `route` {_span((point['host_us'] for point in routing['points']), '.0f')} µs."
    )


def memory(record: Record) -> str:
    tables = record["tables"]
    points = [point for table in tables for point in table["points"]]
    scratch = " and ".join(
        f"{_span((p['scratch_bytes'] / 2**20 for p in points if p['tokens'] == tokens), '.0f')} MiB at T={tokens}"
        for tokens in dict.fromkeys(point["tokens"] for point in points)
    )
    formats = " and ".join(dict.fromkeys(f"`{table['format']}`" for table in tables))
    sizes = _span((table["prepared_over_checkpoint"] for table in tables), ".3f")
    return _blocks(
        f"In {formats} on `{tables[0]['backend']}`, prepared weights take {sizes} times the checkpoint's bytes, and "
        f"the layers' scratch is {scratch}."
    )


def perplexity(record: Record) -> str:
    rows: dict[str, list[str]] = {}
    for point in sorted(record["points"], key=lambda point: not point["weight_only"]):
        change = point["perplexity"] / record["bf16_perplexity"] - 1
        rows.setdefault(point["format"], []).extend([f"{change:+.1%}", f"{point['kl']:.3f}"])
    return _blocks(
        f"`{record['model']}` has a perplexity of {record['bf16_perplexity']:.2f} in bf16, over {record['tokens']} "
        f"tokens on {'one ' + record['gpu'] if record['gpu'] else 'the CPU'}.",
        _table(
            ["Weights", "Perplexity, 16-bit activations", "KL", "Perplexity, FP8 activations", "KL"],
            ([f"`{format}`", *cells] for format, cells in rows.items()),
        ),
    )


# Each section's writer, and the files in bench/results/ that it is given.
SECTIONS: dict[str, tuple[Callable[..., str], list[str]]] = {
    "plot": (plot, ["compare"]),
    "headline": (headline, ["compare"]),
    "serving-headline": (serving_headline, ["serving"]),
    "summary": (summary, ["compare"]),
    "by-tokens": (by_tokens, ["compare"]),
    "serving": (serving, ["serving"]),
    "serving-sglang": (serving, ["serving-sglang"]),
    "generate": (generate, ["generate"]),
    "linear": (linear, ["linear", "linear-quantized"]),
    "lora": (lora, ["lora"]),
    "route": (route, ["route"]),
    "quantizers": (quantizers, ["quantize"]),
    "host": (host, ["host", "route"]),
    "memory": (memory, ["memory"]),
    "prediction": (prediction, ["prediction-h200", "prediction-h100"]),
    "perplexity": (perplexity, ["perplexity"]),
}
