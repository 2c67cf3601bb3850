"""What sm90 chooses to do with a call."""

import itertools

import pytest

# Experts, top-k, H and I.
LAYERS = [(64, 6, 2048, 1408), (256, 8, 7168, 256), (8, 2, 4096, 14336), (512, 22, 1024, 2688), (4, 2, 20000, 8)]
TOKENS = [1, 2, 4, 5, 8, 9, 16, 17, 64, 65, 300, 1000, 3000, 8192, 2**24]


def fits_small_batch(tokens, top_k):
    return tokens <= (16 if top_k <= 16 else 8) and tokens * top_k <= 255


@pytest.mark.parametrize("layer", LAYERS)
def test_only_what_the_kernels_can_do(native, layer):
    for tokens, invariant, fine in itertools.product(TOKENS, (False, True), (False, True)):
        chosen = native.strategy(*layer, tokens, invariant, fine)
        assert not chosen.is_small_batch or (fits_small_batch(tokens, layer[1]) and not fine)
        assert not fine or chosen.tile_rows <= 64
        assert chosen.cluster == 1 or (chosen.tile_rows == 128 and chosen.leaving_ctas == 0)
        assert 0 <= chosen.leaving_ctas <= 132 // 3
        assert not invariant or not chosen.is_small_batch


def test_each_regime_gets_its_own_strategy(native):
    decode, middle, prefill = (native.strategy(256, 8, 7168, 256, tokens, False, False) for tokens in (1, 1024, 8192))
    assert decode.is_small_batch
    assert middle.leaving_ctas > 0
    assert prefill.cluster == 2


@pytest.mark.parametrize("layer", LAYERS)
def test_only_what_the_weight_only_kernels_can_do(native, layer):
    for tokens, invariant, quantized, bits in itertools.product(TOKENS, (False, True), (False, True), (4, 8)):
        chosen = native.weight_only_strategy(*layer, tokens, invariant, quantized, bits)
        is_possible = fits_small_batch(tokens, layer[1]) and not invariant and not quantized
        limit = 832 if tokens <= 4 and tokens * layer[1] <= 32 else 144 * 8 / bits
        reads_little = native.small_batch_weights(*layer, tokens, layer[0]) <= limit * 2**20
        assert chosen.is_small_batch == (is_possible and reads_little)
        sizes = (160,) if invariant or tokens > 64 else (16, 64)
        assert chosen.tile_rows in (sizes if chosen.ctas_per_sm == 1 else (16, 32))
        assert chosen.ctas_per_sm == 1 or bits == 4
        assert not chosen.sorts_input
        assert chosen.cluster == 1
        assert not chosen.leaving_ctas or layer[2] % 256 == 0


def test_an_sm_holds_two_ctas_while_one_short_tile_holds_most_experts_rows(native):
    chosen = [native.weight_only_strategy(128, 8, 2048, 768, tokens, False, False, 4) for tokens in (8, 256, 512)]
    assert [strategy.ctas_per_sm for strategy in chosen] == [2, 2, 1]


def test_only_large_batches_of_wide_experts_are_sorted(native):
    assert native.w4a8_strategy(8, 2, 4096, 14336, 4096).sorts_input
    assert not native.w4a8_strategy(8, 2, 4096, 14336, 256).sorts_input
    assert not native.w4a8_strategy(256, 6, 4096, 512, 8192).sorts_input
    assert native.strategy(8, 2, 4096, 14336, 4096, False, False).sorts_input
    assert not native.strategy(8, 2, 4096, 14336, 256, False, False).sorts_input
    assert not native.strategy(128, 8, 2048, 768, 8192, False, False).sorts_input


def test_sixteen_tokens_are_a_small_batch_only_of_small_experts(native):
    assert native.strategy(512, 10, 2048, 128, 16, False, False).is_small_batch
    assert not native.strategy(256, 8, 7168, 2048, 16, False, False).is_small_batch


def test_the_weights_that_a_small_batch_expects_to_read(native):
    def groups(experts, top_k, tokens, id_limit):
        return native.small_batch_weights(experts, top_k, 2048, 512, tokens, id_limit) / (3 * 2048 * 512)

    assert groups(256, 8, 1, 256) == pytest.approx(8)
    assert groups(32, 8, 1, 256) == pytest.approx(2 / 3)  # one, which counts for less behind an expert map
    assert 64 < groups(256, 8, 16, 256) < 128  # tokens share experts
    assert 2 * 4 <= groups(2, 2, 16, 2) < 2 * 16  # but only four of them a group
    assert 0 <= groups(4, 2, 1, 0) <= 4  # an empty map


@pytest.mark.parametrize("capacity", [1, 16, 17, 64, 65, 128, 129, 4096])
@pytest.mark.parametrize("layer", LAYERS)
def test_masked_tiles_follow_the_capacity_although_k_may_be_split(native, layer, capacity):
    experts, _, hidden, intermediate = layer
    strategies = native.masked_strategies(experts, hidden, intermediate, capacity)
    for chosen, widest in zip(strategies, (128, 160, 160, 112), strict=True):
        tile_rows = 16 if capacity <= 16 else 64 if capacity <= 64 else widest
        assert chosen.tile_rows == (tile_rows if chosen.ctas_per_sm == 1 else min(tile_rows, 32))
        assert chosen.cluster == (2 if widest == 128 and capacity > 128 else 1)
        assert not (chosen.is_small_batch or chosen.leaving_ctas or chosen.sorts_input)
