"""Bad arguments get an error that names the argument, what was expected and what arrived."""

import pytest
import torch

import fp8moe
from cases import REFERENCE, int32, random_batch, random_layer, random_tokens, random_weight, run_fused
from fp8moe import Activation, QTensor


def zeros(*shape, dtype=torch.bfloat16, device="cpu"):
    """Takes no memory, whatever its shape."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": zeros(3, 256, dtype=torch.float32)}, TypeError, "x: .*bfloat16 or torch.float16, got torch.float32"),
        ({"x": zeros(3, 256, dtype=torch.float8_e4m3fn)}, TypeError, "x: .*got torch.float8_e4m3fn"),
        ({"x": [[0.0]]}, TypeError, "x: expected a torch.Tensor, got list"),
        ({"x": zeros(3, 255)}, ValueError, r"x: .*\[tokens, 256\], got \[3, 255\]"),
        ({"x": zeros(1, 3, 256)}, ValueError, r"x: .*got \[1, 3, 256\]"),
        ({"x": zeros(3, 256, device="meta")}, ValueError, "x: expected device cpu, got meta"),
        ({"x": fp8moe.quantize(zeros(3, 256), "mxfp8")}, ValueError, "x: .*fp8_group.*got mxfp8"),
        ({"experts": None}, TypeError, "experts: .*prepare_experts, got NoneType"),
        ({"topk_ids": zeros(3, 2, dtype=torch.int16)}, TypeError, "topk_ids: .*int64, got torch.int16"),
        ({"topk_ids": zeros(4, 2, dtype=torch.int32)}, ValueError, r"topk_ids: .*\[3, top_k\], got \[4, 2\]"),
        ({"topk_ids": zeros(3, 2, dtype=torch.int32, device="meta")}, ValueError, "topk_ids: .*cpu, got meta"),
        ({"topk_weights": zeros(3, 2, dtype=torch.float64)}, TypeError, "topk_weights: .*got torch.float64"),
        ({"topk_weights": zeros(3, 1)}, ValueError, r"topk_weights: .*\[3, 2\], got \[3, 1\]"),
        ({"expert_map": zeros(4)}, TypeError, "expert_map: .*got torch.bfloat16"),
        ({"expert_map": int32([[0]])}, ValueError, r"expert_map: .*got \[1, 1\]"),
        ({"output_scale": torch.tensor(1.0)}, TypeError, "output_scale: expected a float, got Tensor"),
        ({"out": zeros(3, 256, dtype=torch.float16)}, TypeError, "out: .*bfloat16, got torch.float16"),
        ({"out": zeros(2, 256)}, ValueError, r"out: .*\[3, 256\], got \[2, 256\]"),
        ({"out": zeros(3, 256)}, ValueError, r"out: .*share memory, got strides \(0, 0\)"),
        ({"workspace": zeros(8)}, TypeError, "workspace: .*uint8, got torch.bfloat16"),
        ({"workspace": zeros(8, dtype=torch.uint8)}, ValueError, "workspace: .*contiguous"),
    ],
)
def test_fused_moe(changes, error, message):
    layer = random_layer()
    x, weights, ids = random_batch(layer, 3)
    arguments = {"x": x, "experts": REFERENCE.prepare(layer), "topk_weights": weights, "topk_ids": ids}
    with pytest.raises(error, match=f"^{message}"):
        fp8moe.fused_moe(**{**arguments, **changes})


@pytest.mark.parametrize(
    ("tokens", "top_k", "message"), [(3, 33, "1 to 32 .* got 33"), (3, 0, "got 0"), (2**26, 32, r"below 2\^31")]
)
def test_batch_limits(tokens, top_k, message):
    experts = REFERENCE.prepare(random_layer())
    with pytest.raises(ValueError, match=message):
        fp8moe.fused_moe(zeros(tokens, 256), experts, zeros(tokens, top_k), zeros(tokens, top_k, dtype=torch.int32))
    with pytest.raises(ValueError, match=message):
        experts.workspace_bytes(tokens, top_k)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": zeros(3, 256, dtype=torch.float32)}, TypeError, "x: .*bfloat16 or torch.float16, got torch.float32"),
        ({"x": None}, TypeError, "x: expected a torch.Tensor, got NoneType"),
        ({"x": zeros()}, ValueError, r"x: .*\[\.\.\., 256\], got \[\]"),
        ({"x": zeros(2, 256, 3)}, ValueError, r"x: .*\[\.\.\., 256\], got \[2, 256, 3\]"),
        ({"x": zeros(2**16, 2**15, 256)}, ValueError, r"x: .*2\^31 rows, got 2147483648"),
        ({"x": zeros(3, 256, device="meta")}, ValueError, "x: expected device cpu, got meta"),
        ({"x": fp8moe.quantize(zeros(3, 256), "mxfp8")}, ValueError, "x: .*fp8_group.*got mxfp8"),
        ({"packed": zeros(64, 256)}, TypeError, "packed: .*prepare_weight, got Tensor"),
        ({"bias": 1.0}, TypeError, "bias: expected a torch.Tensor, got float"),
        ({"bias": zeros(64, dtype=torch.float64)}, TypeError, "bias: .*got torch.float64"),
        ({"bias": zeros(1, 64)}, ValueError, r"bias: .*\[64\], got \[1, 64\]"),
        ({"bias": zeros(64, device="meta")}, ValueError, "bias: expected device cpu, got meta"),
        ({"out": zeros(2, 3, 64, dtype=torch.float16)}, TypeError, "out: .*bfloat16, got torch.float16"),
        ({"out": zeros(6, 64)}, ValueError, r"out: .*\[2, 3, 64\], got \[6, 64\]"),
        ({"out": zeros(2, 3, 64)}, ValueError, "out: .*share memory"),
        ({"workspace": zeros(8)}, TypeError, "workspace: .*uint8, got torch.bfloat16"),
    ],
)
def test_linear(changes, error, message):
    arguments = {"x": zeros(2, 3, 256), "packed": REFERENCE.prepare_weight(random_weight(1, 64, 256))}
    with pytest.raises(error, match=f"^{message}"):
        fp8moe.linear(**(arguments | changes))


def test_linear_takes_one_matrix():
    with pytest.raises(ValueError, match=r"^packed: expected one \[N, K\] matrix, got 2 experts; grouped_gemm"):
        fp8moe.linear(zeros(3, 256), REFERENCE.prepare_weight(random_weight(2, 64, 256)))


def test_counted_ops():
    experts, packed = REFERENCE.prepare(random_layer(2)), REFERENCE.prepare_weight(random_weight(2, 64, 256))
    counts = int32([1, 1])
    with pytest.raises(ValueError, match=r"x: .*\[2, capacity, 256\], got \[3, 4, 256\]"):
        fp8moe.masked_moe(zeros(3, 4, 256), experts, counts)
    with pytest.raises(TypeError, match=r"counts: .*int32, got torch\.int64"):
        fp8moe.masked_moe(zeros(2, 4, 256), experts, counts.long())
    with pytest.raises(ValueError, match=r"scale of x: .*\[2\], got \[2, 2\]"):
        fp8moe.masked_moe(random_weight(2, 4, 256, "halves"), experts, counts)
    with pytest.raises(ValueError, match=r"counts: .*\[2\], got \[3\]"):
        fp8moe.grouped_gemm(zeros(4, 256), packed, int32([1, 1, 1]))
    with pytest.raises(ValueError, match=r"x: .*2\^31 rows"):
        fp8moe.grouped_gemm(zeros(2**31, 256), packed, counts)
    with pytest.raises(ValueError, match=r"out: .*\[4, 64\], got \[4, 256\]"):
        fp8moe.grouped_gemm(zeros(4, 256), packed, counts, out=random_tokens(4, 256))
    with pytest.raises(TypeError, match=r"packed: .*prepare_weight, got Experts"):
        fp8moe.grouped_gemm(zeros(4, 256), experts, counts)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w13": zeros(4, 256, 256)}, TypeError, "w13: expected a QTensor.*got a torch.bfloat16 tensor"),
        ({"w2": zeros(4, 256, 128)}, TypeError, "w2: expected a QTensor"),
        ({"w13": random_weight(4, 128, 256)}, ValueError, r"w13: .*\[4, 256, 256\].*got \[4, 128, 256\]"),
        ({"w13": [random_weight(4, 128, 256), random_weight(4, 64, 256)]}, ValueError, r"w13\[1\]: .*got \[4, 64"),
        ({"w13": [random_weight(4, 128, 256)] * 3}, ValueError, "w13: .*pair.*got 3"),
        ({"w13": random_weight(4, 256, 256).to("meta")}, ValueError, "w13: expected device cpu like w2, got meta"),
        ({"w2": random_weight(4, 256, 128, "halves")}, ValueError, r"scale of w2: .*\[4\].*got \[4, 2\]"),
        ({"w2": fp8moe.quantize(zeros(256, 128), "fp8_block")}, ValueError, r"w2: .*\[E, H, I\].*got \[256, 128\]"),
        ({"w2": random_weight(2049, 1, 1)}, ValueError, "w2: .*2048 experts, got 2049"),
        ({"activation": "relu2"}, ValueError, r"w13: .*\[E, I, H\]"),
        ({"activation": "swish"}, ValueError, "activation: .*'silu'.*got 'swish'"),
        ({"w13_bias": zeros(4, 128)}, ValueError, r"w13_bias: .*\[4, 256\], got \[4, 128\]"),
        ({"w2_bias": zeros(4, 256, dtype=torch.int32)}, TypeError, "w2_bias: .*got torch.int32"),
        ({"weight_only": "yes"}, TypeError, "weight_only: .*got 'yes'"),
        ({"backend": "cutlass"}, ValueError, "backend: .*'auto'.*got 'cutlass'"),
        ({"backend": "sm80"}, RuntimeError, "(?s:.*)sm80: .*the weights are on cpu"),
        ({"backend": "triton"}, RuntimeError, "(?s:.*)triton: .*the weights are on cpu"),
        ({"backend": "sm90"}, RuntimeError, "(?s:.*)sm90: .*the weights are on cpu"),
        ({"fp4_activations": True}, RuntimeError, "(?s:.*)reference: .*fp4_activations=False"),
    ],
)
def test_prepare_experts(changes, error, message):
    with pytest.raises(error, match=f"^{message}"):
        fp8moe.prepare_experts(**{**random_layer().weights(), **changes})


def test_prepare_weight():
    with pytest.raises(ValueError, match=r"weight\[1\]: .*\[2, N, 64\].*got \[2, 8, 32\]"):
        fp8moe.prepare_weight([random_weight(2, 8, 64), random_weight(2, 8, 32)])
    with pytest.raises(ValueError, match=r"weight: .*empty sequence"):
        fp8moe.prepare_weight([])
    with pytest.raises(ValueError, match=r"weight: .*no empty dimension, got \[2, 0, 64\]"):
        fp8moe.prepare_weight(random_weight(2, 0, 64))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gelu", {"limit": 7}, "limit: .*gelu has no limit, got 7"),
        ("relu2", {"limit": 7}, "limit: "),
        ("silu", {"alpha": 2}, "alpha: .*silu has no alpha, got 2"),
        ("silu", {"limit": 0}, "limit: expected a positive .*got 0"),
        ("swiglu_oai", {"beta": torch.nan}, "beta: .*got nan"),
        ("silu_no_mul", {"up_softcap": 2}, "up_softcap: .*silu_no_mul has no up_softcap"),
        ("situ", {"gate_softcap": torch.inf}, "gate_softcap: .*got inf"),
        ("situ", {"up_softcap": 1e38}, "up_softcap: expected at most"),
        ("swiglu", {}, "activation: expected 'silu', .*got 'swiglu'"),
        ("swiglu_oai", {"alpha": torch.nan}, "alpha: .*got nan"),
    ],
)
def test_activation(kind, options, message):
    with pytest.raises(ValueError, match=message):
        Activation(kind, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"format": "int8"}, ValueError, "format: .*'fp8_block'.*got 'int8'"),
        ({"data": zeros(2, 192, 320)}, TypeError, "data of fp8_block: .*float8_e4m3fn, got torch.bfloat16"),
        ({"data": zeros(320, dtype=torch.float8_e4m3fn)}, ValueError, r"data: .*got \[320\]"),
        ({"scale": zeros(2, 1, 2)}, ValueError, r"scale: .*\[2, 2, 3\].*got \[2, 1, 2\]"),
        ({"scale": zeros(2, 2, 3, dtype=torch.int32)}, TypeError, "scale of fp8_block: .*got torch.int32"),
        ({"scale": zeros(2, 2, 3, device="meta")}, ValueError, "scale of fp8_block: .*cpu, got meta"),
        ({"block": (64, 64)}, ValueError, r"scale: .*\[2, 3, 5\]"),
        ({"block": (128, 64)}, ValueError, r"block of fp8_block: .*got \(128, 64\)"),
        ({"format": "fp8_channel", "block": (64, 64)}, ValueError, "block of fp8_channel: "),
        ({"format": "fp8_channel", "scale": zeros(2, 192)}, ValueError, r"scale: .*\[2, 192, 1\]"),
        ({"format": "fp8_tensor", "scale": zeros(2, 3)}, ValueError, r"scale: .*\[2\] or \[2, 2\]"),
        ({"global_scale": torch.ones(2)}, ValueError, "global_scale of fp8_block: expected None"),
    ],
)
def test_qtensor(changes, error, message):
    good = {"data": zeros(2, 192, 320, dtype=torch.float8_e4m3fn), "scale": zeros(2, 2, 3), "format": "fp8_block"}
    with pytest.raises(error, match=f"^{message}"):
        QTensor(**{**good, **changes})


def test_nvfp4_needs_its_global_scale():
    weight = random_weight(2, 8, 32, "nvfp4")
    for global_scale in (None, torch.ones(3)):
        with pytest.raises(ValueError, match=r"global_scale of nvfp4: .*\[2\], got"):
            QTensor(weight.data, weight.scale, "nvfp4", global_scale)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"tensor": zeros(4, 32, dtype=torch.int8)}, TypeError, "tensor: .*got torch.int8"),
        ({"tensor": zeros(32)}, ValueError, r"tensor: .*got \[32\]"),
        ({"tensor": zeros(4, 33), "format": "mxfp4"}, ValueError, "tensor: .*even K"),
        ({"rounding": "nearest"}, ValueError, "rounding: .*'floor', got 'nearest'"),
        ({"rounding": "up", "format": "nvfp4"}, ValueError, "rounding: .*nvfp4"),
        ({"rounding": "up", "scale": 1.0}, ValueError, "rounding: .*scale is given"),
        ({"scale": 1.0, "format": "fp8_block"}, ValueError, "scale: expected None for fp8_block"),
        ({"scale": -1.0}, ValueError, "scale: .*positive.*got -1.0"),
        ({"scale": torch.ones(3)}, ValueError, r"scale: .*got \[3\]"),
        ({"swizzle": True}, ValueError, "swizzle: expected False for fp8_tensor"),
    ],
)
def test_quantize(changes, error, message):
    with pytest.raises(error, match=f"^{message}"):
        fp8moe.quantize(**{"tensor": zeros(4, 32), "format": "fp8_tensor", **changes})


def test_every_back_end_refuses_unquantized_weights_and_misshapen_scales(target):
    weights = target.put(random_layer().weights())
    w13, w2 = weights["w13"], weights["w2"]
    with pytest.raises(TypeError, match=r"^w13: expected a QTensor.*got a torch\.bfloat16 tensor"):
        fp8moe.prepare_experts(w13.dequantize(torch.bfloat16), w2, **target.options)
    with pytest.raises(ValueError, match=r"^scale of w2: .*\[4\].*got \[4, 2\]"):
        fp8moe.prepare_experts(w13, target.put(random_weight(4, 256, 128, "halves")), **target.options)


def test_every_back_end_refuses_mixed_devices(target):
    layer, elsewhere = random_layer(), "meta" if target.device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"^w13: expected device {target.device}.* got {elsewhere}"):
        fp8moe.prepare_experts(layer.w13.to(elsewhere), target.put(layer.w2), **target.options)
    experts, (x, weights, ids) = target.prepare(layer), random_batch(layer, 3)
    workspace = torch.empty(experts.workspace_bytes(3, 2), dtype=torch.uint8)
    good = {"x": x, "topk_weights": weights, "topk_ids": ids, "expert_map": int32([0, 1, 2, 3])}
    good = target.put(good | {"out": torch.empty_like(x), "workspace": workspace})
    for name, tensor in good.items():
        with pytest.raises(ValueError, match=f"^{name}: expected device {target.device}.*, got {elsewhere}"):
            fp8moe.fused_moe(experts=experts, **(good | {name: tensor.to(elsewhere)}))


def test_a_workspace_that_is_short_or_misaligned(gpu_target):
    layer = random_layer()
    experts, batch = gpu_target.prepare(layer), random_batch(layer, 40)
    workspace = torch.empty(experts.workspace_bytes(40, 2) + 256, dtype=torch.uint8, device="cuda")
    for bad in (workspace[:256], workspace[16:]):
        with pytest.raises((ValueError, RuntimeError), match="workspace"):
            run_fused(gpu_target, experts, *batch, workspace=bad)


def test_a_workspace_for_linear_that_is_short_or_misaligned(gpu_target):
    packed, x = gpu_target.prepare_weight(random_weight(1, 328, 2112)), random_tokens(6000, 2112, device="cuda")
    workspace = torch.empty(packed.workspace_bytes(6000) + 256, dtype=torch.uint8, device="cuda")
    for bad in (workspace[:256], workspace[16:]):
        with pytest.raises((ValueError, RuntimeError), match="workspace"):
            fp8moe.linear(x, packed, x[0, :328], workspace=bad)
