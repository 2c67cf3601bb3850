"""linear's bits depend on its own inputs only: not on neighbours, layout, scratch, batch or other callers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp8moe
from cases import VIEWS, dirty, int32, random_tokens, random_weight, strided_copy
from fp8moe import QTensor
from oracle import assert_same_bits

pytestmark = pytest.mark.any_kind


def token_counts(target):
    """For each tile, with K split. On a GPU, also enough to fill it if N is over 256."""
    return (3, 20, 50, 140, 6000) if target.device == "cuda" else (3, 20)


def dense_layer(target, n=328, k=2112, kind="fp8_block", **options):
    """A packed weight and its bias."""
    return target.prepare_weight(random_weight(1, n, k, kind), **options), target.put(torch.randn(n))


def tokens_on(target, *shape):
    return random_tokens(*shape, device=target.device)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_row_changes_no_other(target, poison):
    packed, bias = dense_layer(target, k=2136)
    for tokens in token_counts(target):
        x = tokens_on(target, tokens, 2136)
        clean = fp8moe.linear(x, packed, bias)
        x[0, -1], x[-1, 0] = poison, poison
        assert_same_bits(fp8moe.linear(x, packed, bias)[1:-1], clean[1:-1], f"{tokens} tokens")


@pytest.mark.parametrize(("n", "k"), [(328, 2112), (333, 2137)])
def test_dirty_buffers(target, n, k):
    packed, bias = dense_layer(target, n, k)
    for tokens in token_counts(target):
        x, size = tokens_on(target, tokens, k), packed.workspace_bytes(tokens)
        clean = fp8moe.linear(x, packed, bias, workspace=torch.zeros(size, dtype=torch.uint8, device=target.device))
        scratch, out = dirty((size + 512,), torch.uint8, target.device), dirty((tokens + 2, n), x.dtype, target.device)
        for _ in range(2):  # The second call finds what the first left behind.
            fp8moe.linear(x, packed, bias, out=out[1:-1], workspace=scratch[256:-256])
            assert_same_bits(out[1:-1], clean, f"{tokens} tokens")
        for guard in (scratch[:256], scratch[-256:], out[0], out[-1]):
            assert (guard.view(torch.uint8) == 0xFF).all()


@pytest.mark.parametrize(("n", "k"), [(40, 8192), (576, 10944), (4096, 512)])
def test_a_workspace_serves_every_smaller_call(gpu_target, n, k):
    """A smaller call can split K further, and so need more room for partial sums."""
    packed, bias = dense_layer(gpu_target, n, k)
    sizes = [packed.workspace_bytes(rows) for rows in range(701)]
    assert sizes == sorted(sizes)
    x = tokens_on(gpu_target, 700, k)
    for rows in (1, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513, 700):
        scratch, counts = dirty((sizes[rows] + 256,), torch.uint8, "cuda"), gpu_target.put(int32([rows]))
        for tokens in (x[:rows], fp8moe.quantize(x[:rows], "fp8_group")):
            for call, argument in [(fp8moe.linear, bias), (fp8moe.linear, None), (fp8moe.grouped_gemm, counts)]:
                y = call(tokens, packed, argument, workspace=scratch[:-256])
                assert_same_bits(y, call(tokens, packed, argument), f"{call.__name__} on {rows} rows")
        assert (scratch[-256:] == 0xFF).all()


@pytest.mark.parametrize("width", [1024, 523])
def test_out_may_be_x(target, width):
    packed, bias = dense_layer(target, width, width)
    for tokens in token_counts(target):
        x = tokens_on(target, tokens, width)
        for rows in (x.clone(), x[None].clone(), torch.stack([x, x], 1).transpose(0, 1)):
            expected = fp8moe.linear(rows, packed, bias)
            assert fp8moe.linear(rows, packed, bias, out=rows) is rows
            assert_same_bits(rows, expected, f"shape {list(rows.shape)}")


@pytest.mark.parametrize("function", ["linear", "grouped_gemm"])
def test_quantized_tokens_may_lie_in_the_memory_of_out(target, function):
    packed, _ = dense_layer(target, 1024, 1024)
    for tokens in token_counts(target):
        x = fp8moe.quantize(tokens_on(target, tokens, 1024), "fp8_group")
        counts = [target.put(int32([tokens]))] if function == "grouped_gemm" else []
        expected = getattr(fp8moe, function)(x, packed, *counts)
        out = torch.empty_like(expected)
        scale = out.view(torch.float32).flatten()[: x.scale.numel()].view_as(x.scale).copy_(x.scale)
        data = out.view(x.data.dtype).view(2, tokens, 1024)[1].copy_(x.data)
        getattr(fp8moe, function)(QTensor(data, scale, x.format), packed, *counts, out=out)
        assert_same_bits(out, expected, f"{tokens} tokens")


def test_bias_may_be_a_row_of_out(target):
    packed, bias = dense_layer(target, k=640)
    for tokens in token_counts(target):
        x = tokens_on(target, tokens, 640)
        out = bias.to(x.dtype).repeat(tokens, 1)
        expected = fp8moe.linear(x, packed, out[0].clone())
        assert_same_bits(fp8moe.linear(x, packed, out[0], out=out), expected, f"{tokens} tokens")


def sliced_copy(tensor):
    """A gap follows each matrix, so a stack of them has no view as [rows, width]."""
    if tensor.dim() < 2:
        return tensor
    shape = (*tensor.shape[:-2], tensor.shape[-2] + 1, tensor.shape[-1])
    return dirty(shape, tensor.dtype, tensor.device)[..., :-1, :].copy_(tensor)


@pytest.mark.parametrize("view", [*VIEWS, sliced_copy])
def test_views_are_read_and_left_unchanged(target, view):
    packed, bias = dense_layer(target, k=640)
    for leading in [(), (2, 3), (2, 1, 35), *((tokens,) for tokens in token_counts(target))]:
        x = tokens_on(target, *leading, 640)
        expected = fp8moe.linear(x, packed, bias)
        x_view, bias_view, out = view(x), view(bias), view(torch.zeros_like(expected))
        assert fp8moe.linear(x_view, packed, bias_view, out=out) is out
        for got, original in [(out, expected), (x_view, x), (bias_view, bias)]:
            assert_same_bits(got, original, f"leading dimensions {leading}")
        if leading:
            x = fp8moe.quantize(x, "fp8_group")
            fp8moe.linear(QTensor(view(x.data), view(x.scale), x.format), packed, bias, out=out)
            assert_same_bits(out, fp8moe.linear(x, packed, bias), f"quantized, leading dimensions {leading}")


def test_out_may_be_some_columns_of_a_wider_tensor(target):
    packed, bias = dense_layer(target, k=640)
    for tokens in token_counts(target):
        x = tokens_on(target, 2, tokens, 640)
        wide, expected = (dirty((2, tokens, 400), x.dtype, target.device) for _ in range(2))
        expected[..., 8:336] = fp8moe.linear(x, packed, bias)
        fp8moe.linear(x, packed, bias, out=wide[..., 8:336])
        assert_same_bits(wide, expected, f"{tokens} tokens")


def test_broadcast_and_strided_inputs(target):
    packed, bias = dense_layer(target, k=640)
    for tokens in token_counts(target):
        x = tokens_on(target, 1, 640).expand(tokens, -1)
        for view in (bias[:1].expand(328), strided_copy(bias.half())):
            assert_same_bits(fp8moe.linear(x, packed, view), fp8moe.linear(x.contiguous(), packed, view.contiguous()))


def test_inputs_that_require_grad(target):
    packed, bias = dense_layer(target, 256, 256)
    x = tokens_on(target, 2, 3, 256)
    expected, bias = fp8moe.linear(x, packed, bias), torch.nn.Parameter(bias)
    y = fp8moe.linear(x.requires_grad_(), packed, bias)
    assert not y.requires_grad
    assert_same_bits(y, expected)
    for rows in (x.detach().clone(), sliced_copy(x.detach())):
        assert_same_bits(fp8moe.linear(rows.requires_grad_(), packed, bias, out=rows).detach(), expected)


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel"])
def test_repeated_calls_give_the_same_bits(target, kind):
    k, runs = (10944, 100) if target.device == "cuda" else (512, 3)
    packed, bias = dense_layer(target, 576, k, kind)
    for tokens in (1, 20, 140):
        x = tokens_on(target, tokens, k)
        results = torch.stack([fp8moe.linear(x, packed, bias) for _ in range(runs)])
        assert_same_bits(results, results[:1].expand_as(results), f"{tokens} tokens")


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel", "block32"])
def test_batch_invariance(target, kind):
    packed, bias = dense_layer(target, kind=kind, batch_invariant=True)
    x = tokens_on(target, 6000 if target.device == "cuda" else 257, 2112)

    def both(rows):
        return fp8moe.linear(rows, packed, bias), fp8moe.grouped_gemm(rows, packed, target.put(int32([len(rows)])))

    wholes = both(x)
    for rows in (slice(0, 1), slice(256, 257), slice(99, 103), slice(50, 70), slice(7, 71), slice(100, 240)):
        for got, whole in zip(both(x[rows]), wholes, strict=True):
            assert_same_bits(got, whole[rows], f"rows {rows}")


def test_two_threads_and_streams_at_once(target):
    packed, bias = dense_layer(target)
    batches = [tokens_on(target, tokens, 2112) for tokens in (3, 70)]
    serial = [fp8moe.linear(x, packed, bias).cpu() for x in batches]

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()) if target.device == "cuda" else torch.no_grad():
            return torch.stack([fp8moe.linear(x, packed, bias) for _ in range(20)]).cpu()

    with ThreadPoolExecutor(2) as pool:
        for results, expected in zip(pool.map(work, batches), serial, strict=True):
            assert_same_bits(results, expected.expand_as(results))


def test_tensors_on_a_gpu_that_is_not_current(gpu_target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    weight, x = random_weight(1, 328, 2112), random_tokens(3, 2112)
    here, there = (
        fp8moe.linear(x.to(device), fp8moe.prepare_weight(weight.to(device), **gpu_target.options)).cpu()
        for device in ("cuda:0", "cuda:1")
    )
    assert torch.cuda.current_device() == 0
    assert_same_bits(there, here)
