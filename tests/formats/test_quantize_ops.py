"""The ops that quantize and lay out scales: direct calls, opcheck and torch.compile."""

import pytest
import torch

import fp8moe
from cases import FORMATS, int32, random_weight
from twins import assert_same_results, tensors_of

OPS = torch.ops.fp8moe


def test_a_round_trip_through_the_ops_alone(any_device):
    values = torch.randn(2, 5, 64, device=any_device)
    data, scale, global_scale = OPS.quantize(values, "nvfp4")
    q = fp8moe.quantize(values, "nvfp4")
    assert_same_results([data, scale, global_scale], q)
    stored = (data, scale.view(torch.uint8), global_scale, "nvfp4", 128)
    assert_same_results(OPS.dequantize(*stored, torch.float16), q.dequantize(torch.float16))
    assert_same_results(OPS.convert(*stored, "mxfp8", swizzle=True), fp8moe.quantize(q, "mxfp8", swizzle=True))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, q: OPS.quantize(x.int(), "mxfp8"), TypeError, "tensor: .*got torch.int32"),
        (lambda x, q: OPS.quantize(x, "int8"), ValueError, "format: .*got 'int8'"),
        (lambda x, q: OPS.quantize(x, "mxfp8", None, "down"), ValueError, "rounding: .*got 'down'"),
        (lambda x, q: OPS.quantize(x, "fp8_group", swizzle=True), ValueError, "swizzle: expected False for fp8_group"),
        (lambda x, q: OPS.quantize(x, "nvfp4", x[0]), ValueError, r"scale: .*got \[64\]"),
        (lambda x, q: OPS.convert(q.data, q.scale[:1], None, "mxfp8", 128, "mxfp4"), ValueError, r"scale: .*\[1, 2\]"),
        (lambda x, q: OPS.dequantize(q.data, q.scale, None, "mxfp8", 128, torch.int8), TypeError, "dtype: .*int8"),
        (lambda x, q: OPS.dequantize(q.data, q.scale, None, "mxfp8", 64, x.dtype), ValueError, "block of mxfp8: "),
        (lambda x, q: OPS.swizzle_scales(x), TypeError, "scale: .*got torch.float32"),
        (lambda x, q: OPS.unswizzle_scales(q.scale, 4, 2), ValueError, r"swizzled: .*got \[4, 2\]"),
    ],
)
def test_ops_refuse_bad_arguments(any_device, call, error, message):
    x = torch.ones(4, 64, device=any_device)
    with pytest.raises(error, match=f"^{message}"):
        call(x, fp8moe.quantize(x, "mxfp8"))


@pytest.mark.compile
@pytest.mark.parametrize(
    "name",
    [
        "quantize",
        "convert",
        "dequantize",
        "swizzle_scales",
        "unswizzle_scales",
        "swizzle_expert_scales",
        "transpose_scales",
    ],
)
def test_opcheck(any_device, name):
    q = random_weight(2, 6, 96, "mxfp4").to(any_device)
    stored = (q.data, q.scale, None, q.format, 128)
    arguments = {
        "quantize": (q.dequantize().mT, "nvfp4", torch.ones(2, device=any_device), None, True),
        "convert": (*stored, "fp8_block"),
        "dequantize": (*stored, torch.bfloat16),
        "swizzle_scales": (q.scale,),
        "unswizzle_scales": (fp8moe.swizzle_scales(q.scale), 6, 3),
        "swizzle_expert_scales": (q.scale[0], int32([2, 3]).to(any_device)),
        "transpose_scales": (q.scale, 6, 1, True),
    }
    assert set(torch.library.opcheck(getattr(OPS, name).default, arguments[name]).values()) == {"SUCCESS"}


@pytest.mark.compile
def test_compiled_with_dynamic_rows(any_device):
    def call(x, counts):
        plain = {format: fp8moe.quantize(x, format) for format in FORMATS}
        swizzled = fp8moe.quantize(x, "nvfp4", scale=0.5, swizzle=True)
        mx_scale = plain["mxfp8"].scale
        return tensors_of(
            [
                *plain.values(),
                swizzled.dequantize(torch.bfloat16),
                fp8moe.quantize(swizzled, "fp8_group", rounding="up"),
                fp8moe.unswizzle_scales(fp8moe.swizzle_scales(mx_scale), *mx_scale.shape),
                fp8moe.swizzle_expert_scales(mx_scale, counts),
                fp8moe.deepgemm_scales(plain["fp8_group"], "sm90"),
                fp8moe.deepgemm_scales(plain["mxfp4"], "sm100"),
            ]
        )

    torch.compiler.reset()
    # Inductor is slow to start, and calls these ops in the same way on every device.
    backend = "inductor" if any_device == "cpu" else "aot_eager"
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=backend)
    counts = int32([2, 130]).to(any_device)
    for rows in (131, 135, 301):
        x = torch.randn(rows, 320, dtype=torch.bfloat16, device=any_device, requires_grad=True)
        with torch.compiler.set_stance("default" if rows == 131 else "fail_on_recompile"):
            got, expected = compiled(x, counts), call(x, counts)
        assert_same_results(got, expected)
        assert [tensor.stride() for tensor in got] == [tensor.stride() for tensor in expected]
        assert not any(tensor.requires_grad for tensor in (*got, *expected))
