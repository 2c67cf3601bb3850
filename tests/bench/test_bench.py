"""`fp8moe bench`: its measurements, its predictions and its files."""

import json
import math
import sys
from xml.etree import ElementTree

import pytest
import torch

import stand_in_gpu
from fp8moe import cli
from fp8moe.benchmark import contenders, roofline
from fp8moe.benchmark.measure import ColdLayer
from fp8moe.benchmark.results import FP8, WEIGHT_ONLY, Crossovers, Point, Series, find_crossovers
from fp8moe.benchmark.roofline import DATASHEETS
from fp8moe.benchmark.shapes import MODELS, Shape
from fp8moe.benchmark.workload import random_batch, random_weights
from fp8moe.formats.table import FORMATS

CPU = torch.device("cpu")
SMALL = ("4,2,128,64", "--tokens", "256", "1", "--vllm")


@pytest.fixture
def bench(run, tmp_path):
    """A function from the command's words to its status, its text and its JSON."""

    def run_bench(*words):
        status, text, _ = run("bench", *words, "--json", str(tmp_path / "bench.json"))
        return status, text, json.loads((tmp_path / "bench.json").read_text())

    return run_bench


@pytest.fixture
def gpu(monkeypatch):
    stand_in_gpu.install(monkeypatch)


def series_of(report):
    return {series["name"]: series for series in report["series"]}


def errors_of(report):
    return {name: max(point["error"] for point in series["points"]) for name, series in series_of(report).items()}


def test_a_prediction_is_labelled_and_lies_above_the_roofline(bench):
    status, text, report = bench("mixtral-8x7b", "--gpu", "H100", "--format", "fp8_tensor", "--tokens", "1", "4096")
    assert status == 0 and report["predicted"] and "A prediction, not a measurement" in text
    follows, wins, wins_clearly = report["crossovers"].values()
    # A byte of weights serves 2 operations a row, and an expert meets a quarter of the tokens.
    assert 0 < wins <= follows < 4 * 989 / 3.35 / 2
    assert f"Predicted: weight-only follows the memory roofline, within 20%, up to {follows} tokens" in text
    assert f"Predicted: FP8 activations win, by over 5%, from {wins} tokens" in text
    assert f"Predicted: FP8 activations win, by over 20%, from {wins_clearly} tokens" in text and wins_clearly > wins
    values, series = 3 * 4096 * 14336, series_of(report)
    for name, value_bytes, peak in [("FP8", 1, 1979e6), ("weight-only", 1, 989e6), ("bf16", 2, 989e6)]:
        few, many = series[name]["points"]
        assert few["memory_us"] == pytest.approx(2 * value_bytes * values / 3.35e6, rel=1e-3)
        assert many["compute_us"] == pytest.approx(4096 * 2 * 2 * values / peak, rel=1e-3)
        assert few["us"] > few["memory_us"] and many["us"] > many["compute_us"]


def test_four_bit_weights_meet_an_fp8_checkpoint_and_lose_to_it_later(bench):
    _, text, report = bench("mixtral", "--gpu", "H100", "--format", "nvfp4")
    assert [series["weights"] for series in report["series"]] == ["fp8_block", "nvfp4", "bf16"]
    assert report["crossovers"]["fp8_wins_from"] > bench("mixtral", "--gpu", "H100")[2]["crossovers"]["fp8_wins_from"]
    assert "the FP8 figures are for fp8_block" in text


def test_a_prediction_says_where_its_costs_are_untried(bench):
    notes = {name: bench("mixtral", "--gpu", name, "--tokens", "1")[1] for name in ("H100", "A100", "B200")}
    assert [name for name, text in notes.items() if "have not been timed" in text] == ["A100", "B200"]


@pytest.mark.parametrize("name", DATASHEETS)
def test_fp8_is_predicted_exactly_where_the_data_sheet_has_it(bench, name):
    _, text, report = bench("qwen3-30b-a3b", "--gpu", name.lower(), "--tokens", "1")
    has_fp8 = report["ceilings"]["fp8_tflop_per_s"] is not None
    assert ("FP8" in series_of(report)) == has_fp8 == ("FP8 activations win, by over 5%, from" in text)


@pytest.mark.parametrize("model", MODELS)
def test_every_named_model_can_be_sharded_and_predicted(bench, model):
    _, _, report = bench(model.upper(), "--gpu", "B200", "--format", "mxfp4", "--tp", "8", "--ep", "2", "--tokens", "1")
    whole, shape = MODELS[model], report["shape"]
    assert (2 * shape["experts"], 8 * shape["intermediate"]) == (whole.experts, whole.intermediate)
    assert series_of(report)["FP8"]["weights"] == "mxfp4"


def test_the_expected_work_is_the_mean_over_random_routings():
    shape = Shape(32, 4, 8, 8).share(ep=3)
    batches = [random_batch(shape, 5, CPU) for _ in range(1000)]
    used, rows = (sum(map(count, batches)) / 1000 for count in (lambda b: b.experts_used, lambda b: sum(b.counts)))
    expected = roofline.expected_work(shape, 10**6, 5)
    assert roofline.layer_work(shape, 10**6, 5, used, rows) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("fp8", "weight_only", "expected"),
    [
        ([15, 11, 11, 12, 20], [16, 11, 11, 20, 40], (4, 8, 8)),
        ([15, 11, 11, 12, 20], [16, 11, 12, 14, 40], (4, 4, 16)),
        ([10, 11, 11, 12, 20], [16, 11, 11, 12, 40], (8, 16, 16)),  # an early win that does not last
        ([15, 11, 11, 11, 11], [16, 11, 11, 11, 11], (16, None, None)),
        ([13, 13, 13], [16, 16, 16, 16, 16], (None, 1, 1)),
    ],
)
def test_crossovers(fp8, weight_only, expected):
    series = [
        Series(name, "", False, "", [Point(2**i, us, memory_us=10, compute_us=1) for i, us in enumerate(times)])
        for name, times in ((FP8, fp8), (WEIGHT_ONLY, weight_only))
    ]
    assert find_crossovers(series, slack=1.2) == Crossovers(*expected)


def test_a_sweep_times_and_checks_each_series(gpu, bench):
    status, text, report = bench(*SMALL)
    assert status == 0 and not report["predicted"] and "Measured on one Test GPU" in text and "redict" not in text
    errors = errors_of(report)
    assert 0.02 < errors["FP8"] < 0.07 and 0 < errors["weight-only"] < 0.005 and 0 < errors["bf16"] < 0.01
    values = 3 * 128 * 64
    for name, expert_bytes, rate in (
        ("FP8", values + 12, 2e5),
        ("weight-only", values + 12, 1e5),
        ("bf16", 2 * values, 1e5),
    ):
        one, many = series_of(report)[name]["points"]
        assert (one["tokens"], many["tokens"], one["us"], many["us"]) == (1, 256, *[stand_in_gpu.LAYER_US] * 2)
        assert one["memory_us"] == pytest.approx((2 * expert_bytes + 4 * 128) / 1e3)
        assert many["compute_us"] == pytest.approx(256 * 2 * 2 * values / rate)
    assert "up to at least 256 tokens" in text and "do not win, by over 5%, at 256 tokens" in text


@pytest.mark.parametrize("format", [*FORMATS, "int4-g64-zp", "int4-row"])
def test_a_ranks_share_is_right_in_every_format(gpu, bench, format):
    _, _, report = bench("7,2,64,128", "--tp", "2", "--ep", "3", "--format", format, "--tokens", "1024", "--vllm")
    assert [report["shape"][key] for key in ("experts", "remote_experts", "intermediate")] == [3, 4, 64]
    errors = errors_of(report)
    assert errors.pop("FP8") < 0.07 and len(errors) == 2 and max(errors.values()) < 0.01


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("shape", [Shape(4, 2, 64, 32, gated=False), Shape(16, 1, 64, 32).share(ep=8)], ids=str)
def test_the_bf16_baseline_on_both_of_its_paths(gpu, shape, is_grouped):
    layer = ColdLayer(random_weights(shape, "fp8_block", CPU), contenders.TorchBf16, 10**6)
    for copy in layer.copies:
        copy._is_grouped = is_grouped
    assert all(0 < layer.measure(tokens).error < 0.01 for tokens in (1, 40))


@pytest.mark.parametrize("spoil", [lambda y: 1.3 * y, lambda y: y.index_fill(0, torch.tensor(200), math.nan)])
def test_a_wrong_result_gets_no_time_and_fails_the_command(gpu, bench, monkeypatch, spoil):
    fused_moe = contenders.fused_moe
    wrong = lambda x, *others, **named: (spoil if len(x) > 1 else torch.clone)(fused_moe(x, *others, **named))  # noqa: E731
    monkeypatch.setattr(contenders, "fused_moe", wrong)
    status, text, report = bench(*SMALL)
    assert status == 1 and report["failed"]
    assert [len(series["points"]) for series in report["series"]] == [1, 1, 2]
    assert "weight-only has no time from 256 tokens on: RuntimeError: its result is wrong" in text


def test_a_baseline_that_does_not_fit_is_left_out(gpu, bench, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(contenders.TorchBf16, "__init__", exhaust)
    status, text, report = bench(*SMALL)
    assert status == 0 and [*series_of(report)] == ["FP8", "weight-only"] and "bf16 has no time" in text


def test_one_copy_is_cold_if_it_is_far_larger_than_l2(monkeypatch):
    stand_in_gpu.install(monkeypatch, free_bytes=2**17, l2_bytes=1000)
    weights = random_weights(Shape(4, 2, 128, 64), "fp8_block", CPU)
    layer = ColdLayer(weights, contenders.Fp8moe, weights.nbytes)
    assert len(layer.copies) == 1 and layer.measure(1).cold


def test_weights_that_stay_in_l2_are_marked(monkeypatch, bench):
    stand_in_gpu.install(monkeypatch, free_bytes=2**19, l2_bytes=2**20)
    _, text, report = bench(*SMALL)
    assert "x) * |" in text and "out of L2" in text and not series_of(report)["FP8"]["points"][0]["cold"]


@pytest.mark.parametrize("where", [[], ["--gpu", "H200"]], ids=["measured", "predicted"])
def test_the_plot_names_its_source_and_keeps_a_path_as_text(gpu, bench, tmp_path, where):
    matplotlib = pytest.importorskip("matplotlib")
    config = tmp_path / r"$\nonsense$ <b>.json"
    config.write_text(
        json.dumps({"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 64})
    )
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        bench(str(config), *SMALL[1:], *where, "--plot", str(tmp_path / "plot.svg"))
    words = " ".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert config.name in words and "roofline: weight-only, fp8_block" in words
    assert ("PREDICTED" in words) == bool(where)
    assert f"FP8, fp8_block ({'sm90' if where else 'reference'})" in words


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mixtral", "torch sees no GPU to measure; for a prediction, pass --gpu with A100"),
        ("deepseek --gpu H100", "deepseek-v2-lite, deepseek-v2, deepseek-v3"),
        ("nothing --gpu H100", "MODEL: expected a config.json, E,k,H,I, "),
        ("./nothing.json --gpu H100", "no such folder or file"),
        ("8,2,64 --gpu H100", "four whole numbers"),
        ("8,9,64,64 --gpu H100", "k at most E"),
        ("8,2,0,64 --gpu H100", "expected sizes from 1"),
        (f"8,2,{10**30},64 --gpu H100", "expected sizes from 1"),
        ("4096,2,64,64 --gpu H100", "at most 2048 experts"),
        ("64,33,64,64 --gpu H100", "top_k: expected 1 to 32"),
        ("8,2,63,64 --gpu H100 --format nvfp4", "63"),
        ("mixtral --gpu H100 --ep 16", "expert-parallel size: expected at most 8"),
        (f"mixtral --gpu H100 --tokens {2**30}", "below 2^31"),
        ("mixtral --gpu H100 --plot plot.txt", "ends in .png, .svg or .pdf"),
        ("mixtral --gpu H100 --plot plot.png", "needs matplotlib"),
        ("mixtral --gpu H100 --json missing/out.json", "in a folder that exists"),
    ],
)
def test_refusals(monkeypatch, capsys, tmp_path, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert cli.main(["bench", *words.split()]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out and not [*tmp_path.iterdir()]


@pytest.mark.parametrize("name", ["T4", "4090", "H100-PCIe", "9.0"])
def test_a_gpu_with_no_data_sheet_gets_the_list(capsys, name):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "mixtral", "--gpu", name])
    assert "RTX4090, H100, H800" in capsys.readouterr().err.splitlines()[-1]


def test_a_layer_too_large_for_the_gpu_is_refused_at_once(gpu, capsys):
    assert cli.main(["bench", "deepseek-v3"]) == 1
    assert "take 22.6 GB, and 1.1 GB are free" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("words", [[], ["--ep", "4", "--format", "nvfp4"]], ids=["whole", "ep"])
def test_a_sweep_on_this_gpu(bench, words):
    status, text, report = bench("16,2,2048,1024", *words, "--tokens", "1", "64", "2048", "--vllm")
    assert status == 0 and "has no time" not in text, text
    errors = errors_of(report)
    assert errors.pop("FP8", 0) < 0.06 and len(errors) == 2 and max(errors.values()) < 0.01
