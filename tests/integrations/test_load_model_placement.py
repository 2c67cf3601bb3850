"""`load_model` with `from_pretrained`'s arguments. Without GPUs, cpu:0 and cpu:1 stand for two of them."""

import shutil

import huggingface_hub
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import architectures
import fp8moe
import models
from checkpoints import BFLOAT16, WRITERS
from fp8moe import nn
from models import save_model, transformers

pytest.importorskip("accelerate")
balancing = pytest.importorskip("fp8moe.integrations.transformers.balancing")
blocks = pytest.importorskip("fp8moe.integrations.transformers.blocks")
building = pytest.importorskip("fp8moe.integrations.transformers.building")
loader = pytest.importorskip("fp8moe.integrations.transformers.model")
placing = pytest.importorskip("fp8moe.integrations.transformers.placement")
pytestmark = pytest.mark.filterwarnings("error:fp8moe", "ignore:fp8moe.*will run on the CPU")

LOGITS = 0.025
FIRST, LAST = "model.layers.0", "model.layers.1"
# Each is a function from the second device. The first is GPU 0.
SPLITS = {
    "last-layer": lambda other: {"": 0, LAST: other},
    "first-layer": lambda other: {"": 0, FIRST: other},
    "halves": lambda other: {"model.embed_tokens": 0, FIRST: 0, LAST: other, "model.norm": other, "lm_head": other},
    "embedding": lambda other: {"model.embed_tokens.weight": other, "": 0},
    "all-but-a-layer": lambda other: {"": other, LAST: 0},
    "block": lambda other: {"": 0, f"{LAST}.mlp": other},
    "experts": lambda other: {"": 0, f"{FIRST}.mlp.experts": other, f"{LAST}.mlp.experts": other},
    "router": lambda other: {"": 0, f"{LAST}.mlp.gate": other, f"{LAST}.self_attn.q_proj": other},
    "shared-gate": lambda other: {"": 0, f"{LAST}.mlp.shared_expert_gate": other},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    return save_model(tmp_path_factory.mktemp("two"), "qwen2_moe", WRITERS["block"])


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    torch.manual_seed(0)
    return save_model(tmp_path_factory.mktemp("eight"), "qwen3_moe", WRITERS["block"], num_hidden_layers=8)


@pytest.fixture
def two_gpus(monkeypatch):
    """Returns the device that each module was packed for, by name."""
    packed_for = {}

    def with_index(place):
        return torch.device("cpu", place) if isinstance(place, int) else torch.device(place)

    def noting(put):
        return lambda builder, path: packed_for.update({path: builder.device.index}) or put(builder, path)

    monkeypatch.setattr(placing, "_with_index", with_index)
    for name in ("put_linear", "put_experts"):
        monkeypatch.setattr(building.Builder, name, noting(getattr(building.Builder, name)))
    return packed_for


def packed(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.PackedModule)}


def place_of(name, device_map):
    return device_map[max((key for key in device_map if f"{name}.".startswith(f"{key}.") or not key), key=len)]


def stored_bytes(saved):
    return sum(tensor.nbytes for tensor in saved.tensors().values())


def layers_on(model, place):
    return [i for i in range(len(model.model.layers)) if place_of(f"model.layers.{i}", model.hf_device_map) == place]


def assert_generates(saved, model, **options):
    prompt = torch.randint(models.VOCABULARY, (2, 5), device=model.device)
    result = model.generate(prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **options)
    expected = saved.exact(result.sequences.cpu()).logits[:, 4:-1]
    assert result.sequences.device == prompt.device
    assert (torch.stack(result.logits, 1).cpu() - expected).norm() / expected.norm() < LOGITS


@pytest.mark.parametrize("other", [1, "cpu"])
@pytest.mark.parametrize("split", SPLITS)
def test_each_module_is_packed_where_it_runs(saved, two_gpus, split, other):
    device_map = SPLITS[split](other)
    model = fp8moe.load_model(saved.folder, device_map=device_map)
    assert model.hf_device_map == device_map and saved.error_of(model) < LOGITS
    expected = {name: place_of(name, device_map) for name in packed(model)}
    assert {name: "cpu" if index is None else index for name, index in two_gpus.items()} == expected
    assert model.get_submodule(f"{LAST}.mlp").holds_shared == (split not in ("experts", "shared-gate"))


@pytest.mark.parametrize("other", [1, "cpu"])
@pytest.mark.parametrize("split", SPLITS)
def test_no_operation_meets_two_devices(saved, two_gpus, monkeypatch, split, other):
    """Fake tensors have no values, but they tell meta:0 from meta:1 as real ones do GPUs."""
    dispatch, placements = loader.dispatch, []
    monkeypatch.setattr(loader, "dispatch", lambda model, placement: placements.append(placement))
    model = fp8moe.load_model(saved.folder, device_map=SPLITS[split](other))
    entries = placements[0].entries.items()
    fakes = {name: each if each.index is None else torch.device("meta", each.index) for name, each in entries}
    placement = placing.Placement(fakes, saved.exact)
    make = torch.tensor  # on a machine with a GPU, it drops a meta device's index before the tensor becomes fake
    monkeypatch.setattr(torch, "tensor", lambda data, device="cpu", **options: make(data, **options).to(device))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for path, module in model.named_modules():
            device = placement.of(path)
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                setattr(module, name, torch.nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device=device)))
            if isinstance(module, nn.PackedModule):
                module.packed.device = device
                module.packed._packed = [torch.empty_like(each, device=device) for each in module.packed.tensors()]
            monkeypatch.setattr(module, "_apply", lambda *_, **__: None)  # it cannot swap fake parameters
        dispatch(model, placement)
        tokens = torch.zeros(2, 5, dtype=torch.long, device=model.device)
        assert model(tokens, attention_mask=torch.ones_like(tokens)).logits.device == tokens.device


@pytest.mark.gpu
@pytest.mark.parametrize("other", [1, "cpu"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_split_with_a_gpu(saved, split, other):
    if other == 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    device_map = SPLITS[split](other)
    model = fp8moe.load_model(saved.folder, device_map=device_map, weight_only=True)
    for name, module in packed(model).items():
        assert module.packed.device == torch.device(place_of(name, device_map))
        assert (module.packed.backend == "reference") == (module.packed.device.type == "cpu")
    for name, parameter in model.named_parameters():
        assert parameter.device == torch.device(place_of(name, device_map)), name
    assert saved.error_of(model) < LOGITS
    assert_generates(saved, model)
    assert_generates(saved, model, cache_implementation="static", disable_compile=True)


@pytest.mark.gpu
def test_auto_fills_a_gpu_and_then_the_cpu(deep):
    room = stored_bytes(deep) // 2
    with pytest.warns(UserWarning, match="will run on the CPU"):
        model = fp8moe.load_model(deep.folder, device_map="auto", max_memory={0: room, "cpu": "1GB"}, weight_only=True)
    assert layers_on(model, 0) and layers_on(model, "cpu") and deep.error_of(model) < 2 * LOGITS
    held = [*model.parameters(), *(tensor for module in packed(model).values() for tensor in module.packed.tensors())]
    assert room / 2 < sum(tensor.nbytes for tensor in held if tensor.is_cuda) <= room


@pytest.mark.gpu
def test_auto_leaves_the_cpu_out_if_the_model_fits(saved):
    model = fp8moe.load_model(saved.folder, device_map="auto", weight_only=True)
    assert {module.packed.device.type for module in packed(model).values()} == {"cuda"}
    assert saved.error_of(model) < LOGITS


def test_a_split_model_generates_with_each_block_as_one_call(saved, two_gpus, monkeypatch):
    model, calls = fp8moe.load_model(saved.folder, device_map=SPLITS["halves"](1)), []
    monkeypatch.setattr(blocks, "moe_block", lambda *a, **k: calls.append(a) or fp8moe.moe_block(*a, **k))
    assert_generates(saved, model)
    assert len(calls) == 2 * 4


def test_the_cpus_share_is_announced_and_takes_the_reference(saved, two_gpus):
    with pytest.warns(UserWarning, match=f"{LAST}.mlp.experts, .* will run on the CPU") as caught:
        model = fp8moe.load_model(saved.folder, device_map={"": "cpu", "model.norm": 0, FIRST: 0, LAST: "cpu"})
    assert caught[0].filename == __file__ and saved.error_of(model) < LOGITS
    model = fp8moe.load_model(saved.folder, device_map={"": "cpu", "lm_head": 0}, backend="sm90")
    assert {module.packed.backend for module in packed(model).values()} == {"reference"}


@pytest.mark.parametrize("device_map", ["cpu", torch.device("cpu"), {"": "cpu"}, {"model": "cpu", "lm_head": "cpu:0"}])
def test_one_device_needs_no_hooks_and_no_accelerate(saved, monkeypatch, device_map):
    monkeypatch.setattr(balancing, "_has_accelerate", lambda: False)
    model = fp8moe.load_model(saved.folder, device_map=device_map)
    assert not any(hasattr(module, "_hf_hook") for module in model.modules()) and saved.error_of(model) < LOGITS


def test_without_accelerate_only_a_split_is_refused(saved, two_gpus, monkeypatch):
    monkeypatch.setattr(balancing, "_has_accelerate", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert saved.error_of(fp8moe.load_model(saved.folder, device_map="auto")) < LOGITS
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for device_map in ("auto", SPLITS["halves"](1)):
        with pytest.raises(ImportError, match="pip install accelerate"):
            fp8moe.load_model(saved.folder, device_map=device_map)


@pytest.mark.parametrize(
    ("strategy", "first"), [("auto", {3, 4, 5}), ("balanced", {3, 4, 5}), ("balanced_low_0", {0}), ("sequential", {5})]
)
def test_a_strategy_counts_the_packed_bytes(deep, two_gpus, strategy, first):
    """In 16 bits the model would not fit."""
    size = stored_bytes(deep)
    max_memory = {0: int(0.8 * size), 1: f"{int(1.1 * size) // 1000}KB"}
    model = fp8moe.load_model(deep.folder, device_map=strategy, max_memory=(given := dict(max_memory)))
    count = sum(index == 0 for name, index in two_gpus.items() if name.endswith("experts"))
    assert count in first and given == max_memory
    assert [index for name, index in two_gpus.items() if name.endswith("experts")] == [0] * count + [1] * (8 - count)
    assert deep.error_of(model) < 2 * LOGITS


def test_free_memory_is_not_filled_to_the_brim(deep, two_gpus, monkeypatch):
    """Packing needs room for a second copy of a layer's experts."""
    size, get_max_memory = stored_bytes(deep), balancing.search.get_max_memory
    free = {0: 0, 1: size, "cpu": 10 * size}
    monkeypatch.setattr(balancing.search, "get_max_memory", lambda given: get_max_memory(given or dict(free)))
    model = fp8moe.load_model(deep.folder, device_map="sequential")
    assert layers_on(model, 1) == [*range(6)] and layers_on(model, "cpu") == [6, 7]


@pytest.mark.parametrize(
    ("writer", "options"),
    [(WRITERS["modelopt_nvfp4"], {}), (BFLOAT16, {"quantize": "mxfp4"}), (WRITERS["block"], {"ignore": "experts"})],
    ids=["stored", "quantized-here", "ignored"],
)
def test_the_search_sees_what_the_model_will_take(tmp_path, monkeypatch, writer, options):
    folder = save_model(tmp_path, "qwen2_moe", writer, tie_word_embeddings=True).folder
    search, seen = balancing.search._get_device_map, []
    monkeypatch.setattr(balancing.search, "_get_device_map", lambda *a: seen.append(a[0]) or search(*a))
    model = fp8moe.load_model(folder, device_map="auto", max_memory={"cpu": "1GB"}, **options)
    assert seen[0].get_memory_footprint() == pytest.approx(model.get_memory_footprint(), rel=0.01)


def test_a_table_that_may_stay_on_the_cpu_does_if_it_fits_no_gpu(tmp_path, two_gpus):
    tiny = architectures.random_model("qwen4_exp_text")
    tiny.config.ngram_vocab_size_base = 20000
    type(tiny)(tiny.config).bfloat16().save_pretrained(tmp_path)
    options = {"quantize": "fp8_channel", "device_map": "auto"}
    whole = fp8moe.load_model(tmp_path, max_memory={0: "1GB"}, **options)
    path, table = next(each for each in whole.named_modules() if each[0].endswith("ngram_embedding"))
    model = fp8moe.load_model(tmp_path, max_memory={0: table.weight.nbytes}, **options)
    assert not hasattr(whole, "hf_device_map") and model.hf_device_map == {"": 0, path: "cpu"}
    assert torch.equal(architectures.logits_of(model), architectures.logits_of(whole))


def test_a_model_that_would_need_the_disk_is_refused(deep, two_gpus):
    max_memory = dict.fromkeys((0, "cpu"), stored_bytes(deep) // 3)
    with pytest.raises(ValueError, match=r"the weights take .* no room for .*model.layers.*offloaded to disk"):
        fp8moe.load_model(deep.folder, device_map="auto", max_memory=max_memory)
    assert not two_gpus


@pytest.mark.parametrize(
    ("device_map", "message"),
    [
        ({"": 0, "model.layers.2": 1}, "it has no model.layers.2"),
        ({"model.layers": 0, "lm_head": 1}, "a device for model.embed_tokens.weight, model.norm.weight"),
        ({"": 0, f"{LAST}.mlp.experts.down_proj": 1}, f"one device for the tensors of {LAST}.mlp.experts"),
    ],
    ids=["unknown", "incomplete", "inside-a-module"],
)
def test_a_map_that_does_not_fit_the_model(saved, two_gpus, device_map, message):
    with pytest.raises(ValueError, match=f"^device_map: .*{message}"):
        fp8moe.load_model(saved.folder, device_map=device_map)


def test_tied_weights_share_a_device(tmp_path, two_gpus):
    tied = save_model(tmp_path, "qwen3_moe", WRITERS["block"], tie_word_embeddings=True, num_hidden_layers=4)
    with pytest.raises(ValueError, match=r"lm_head.weight, model.embed_tokens.weight, which are tied"):
        fp8moe.load_model(tied.folder, device_map={"": 0, "lm_head": 1})
    model = fp8moe.load_model(tied.folder, device_map="auto", max_memory={0: "1GB", 1: "1GB"})
    assert layers_on(model, 1) and model.hf_device_map["lm_head"] == model.hf_device_map["model.embed_tokens"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device_map": "disk"}, ValueError, "device_map: .*'disk'; packed weights stay where they run"),
        ({"device_map": {"": "cpu", "lm_head": "disk"}}, ValueError, r"device_map\['lm_head'\]: .*'disk'"),
        ({"device_map": "meta"}, ValueError, "device_map: .*'meta'"),
        ({"device_map": "automatic"}, ValueError, "device_map: .*'automatic'"),
        ({"device_map": 99}, ValueError, "device_map: expected a device of this machine, got 99"),
        ({"device_map": ["cpu"]}, TypeError, "device_map: expected a device, a dict"),
        ({"device_map": {}}, TypeError, "device_map: expected a device, a dict"),
        ({"device_map": {"": None}}, TypeError, r"device_map\[''\]: expected a device"),
        ({"device_map": "cpu", "device": "cpu"}, ValueError, "device: .* got both"),
        ({"max_memory": {"cpu": "1GB"}}, ValueError, "max_memory: expected it only with device_map='auto'"),
        ({"device_map": "auto", "max_memory": "1GB"}, TypeError, "max_memory: expected a dict"),
        ({"device_map": "auto", "max_memory": {"disk": "1GB"}}, ValueError, "max_memory: .*'disk'"),
        ({"device_map": "auto", "offload_folder": "spill"}, TypeError, "offload_folder: expected"),
        ({"dtype": torch.float32}, ValueError, "dtype: expected .*torch.bfloat16.* got torch.float32"),
        ({"revision": 3}, TypeError, "revision: expected"),
        ({"attn_implementation": True}, TypeError, "attn_implementation: expected"),
    ],
)
def test_wrong_arguments_are_refused_before_reading(options, error, message):
    with pytest.raises(error, match=f"^{message}"):
        fp8moe.load_model("no such folder", **options)


def test_from_pretrained_spreads_what_it_leaves_to_fp8moe(tmp_path, two_gpus):
    saved = save_model(tmp_path, "qwen3_moe", WRITERS["modelopt_fp8"], num_hidden_layers=4)
    options = {"device_map": "auto", "max_memory": {0: "1GB", 1: "1GB"}, "experts_implementation": "fp8moe"}
    with pytest.warns(UserWarning, match="loaded as by fp8moe.load_model"):
        model = transformers.AutoModelForCausalLM.from_pretrained(saved.folder, **options)
    assert {*two_gpus.values()} == {0, 1} and saved.error_of(model) < 2 * LOGITS


@pytest.mark.parametrize(
    ("stated", "dtype", "expected"),
    [
        ("bfloat16", torch.float16, torch.float16),
        ("float16", "bfloat16", torch.bfloat16),
        ("float16", "auto", torch.float16),
        ("float32", "auto", torch.bfloat16),
    ],
)
def test_dtype(tmp_path, stated, dtype, expected):
    saved = save_model(tmp_path, "qwen3_moe", WRITERS["block"], num_hidden_layers=1)
    saved.edit(dtype=stated)
    model = fp8moe.load_model(saved.folder, device="cpu", dtype=dtype)
    assert {each.dtype for each in model.parameters()} == {expected} and saved.error_of(model) < LOGITS


def test_attn_implementation(saved, monkeypatch):
    assert fp8moe.load_model(saved.folder, device="cpu").config._attn_implementation == "sdpa"
    model = fp8moe.load_model(saved.folder, device="cpu", attn_implementation="eager")
    assert len(model(torch.tensor([[1, 2]]), output_attentions=True).attentions) == 2
    monkeypatch.delattr(loader, "build")  # which reads the weights
    with pytest.raises(ValueError, match='attn_implementation="novel"'):
        fp8moe.load_model(saved.folder, device="cpu", attn_implementation="novel")


def test_flash_attention_is_refused_for_a_layer_on_the_cpu(saved, two_gpus, monkeypatch):
    monkeypatch.setattr(loader.Architecture, "check_attention", lambda *_: None)  # as if it were installed
    with pytest.raises(ValueError, match=f"needs a GPU, and {LAST}.self_attn is on the CPU"):
        fp8moe.load_model(saved.folder, device_map={"": 0, LAST: "cpu"}, attn_implementation="flash_attention_2")


def test_revision(saved, tmp_path, monkeypatch):
    commit, asked = tmp_path / ("c" * 40), []

    def download(name, *, allow_patterns, revision):
        asked.append(revision)
        return shutil.copytree(saved.folder, commit, dirs_exist_ok=True)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert saved.error_of(fp8moe.load_model("org/model", device="cpu", revision="v2")) < LOGITS
    assert asked == ["v2"]
