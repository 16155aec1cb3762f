import pytest
import torch

import torch_compat as tc
from tests.support.oracles import ordered_probabilities, sequence_codes
from tests.support.stats import assert_follows, assert_uniform
from tests.torch_compat.bridge.test_dlpack import VIEWS
from torch_compat._functional import multinomial

WEIGHTS = torch.tensor([1.0, 0.0, 2.0, 5.0])


@pytest.fixture(autouse=True, params=["in JAX", "on the host"])
def seeded(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(
        multinomial, "MAX_HOST_DRAW_SIZE", -1 if request.param == "in JAX" else 2**62
    )


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize("shape", [(5,), (3, 5), (0, 5)])
@pytest.mark.parametrize("count", [1, 4])
def test_shape_and_dtype_are_torchs(shape, count, replacement):
    ours, theirs = (
        m(torch.ones(shape), count, replacement) for m in (tc.multinomial, torch.multinomial)
    )
    assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
    assert ours.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
def test_frequencies(dtype):
    assert_follows(tc.multinomial(WEIGHTS.to(dtype), 20_000, True), WEIGHTS)
    pairs = tc.multinomial(WEIGHTS.to(dtype).expand(20_000, 4), 2)
    assert_follows(sequence_codes(pairs, 4), ordered_probabilities(WEIGHTS, 2))


def test_inputs_that_torch_gets_wrong():
    assert_uniform(tc.multinomial(torch.ones(2**24 + 1), 10_000, True) % 8, 8)
    assert_uniform(tc.multinomial(torch.full((3,), 3e38), 20_000, True), 3)
    tiny = torch.tensor([1e-60, 3e-60], dtype=torch.float64)
    assert_follows(tc.multinomial(tiny, 20_000, True), [1, 3])
    with pytest.raises(ValueError, match="2 are drawable"):
        tc.multinomial(torch.tensor([0, 0.5, 0, 0.5, 0]), 4)


@pytest.mark.parametrize("name", ["sliced", "transposed", "expanded", "requires_grad"])
def test_views_draw_as_their_values_do(name):
    draws = [
        tc.multinomial(tensor, 9, True, generator=torch.Generator().manual_seed(1))
        for tensor in (VIEWS[name], torch.tensor(VIEWS[name].tolist()))
    ]
    assert torch.equal(*draws)


def test_bad_input():
    with pytest.raises(ValueError, match=r"negative at index \(0, 1\)"):
        tc.multinomial(VIEWS["negated view"], 1)
    with pytest.raises(ValueError, match="num_samples"):
        tc.multinomial(WEIGHTS, 0)
    with pytest.raises(ValueError, match="5 of 4"):
        tc.multinomial(WEIGHTS, 5)


def test_it_follows_torchs_generators():
    first, second = (tc.multinomial(WEIGHTS, 50, True) for _ in range(2))
    torch.manual_seed(0)
    tc.multinomial(WEIGHTS, 50, True, generator=torch.Generator())
    assert torch.equal(tc.multinomial(WEIGHTS, 50, True), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize("draw_from", [lambda row: row, lambda row: WEIGHTS])
def test_vmap(draw_from, replacement):
    def mapped(randomness, count):
        def draw(row):
            return tc.multinomial(draw_from(row), 2, replacement)

        return torch.vmap(draw, 1, randomness=randomness)(WEIGHTS.expand(count, 4).T)

    expected = torch.outer(WEIGHTS, WEIGHTS) if replacement else ordered_probabilities(WEIGHTS, 2)
    assert_follows(sequence_codes(mapped("different", 20_000), 4), expected)
    assert len(mapped("same", 30).unique(dim=0)) == 1
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error", 2)


def test_nested_vmap():
    inner = torch.vmap(lambda row: tc.multinomial(row, 30, True), randomness="different")
    draws = torch.vmap(inner, randomness="same")(torch.ones(2, 3, 9))
    assert torch.equal(draws[0], draws[1])
    assert len(draws[0].unique(dim=0)) == 3


def test_compile():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def two_draws(logits):
        return [tc.multinomial(logits.softmax(-1), 5000, True) for _ in range(2)]

    first, second = two_draws(WEIGHTS.log().requires_grad_())
    assert_follows(first * 4 + second, torch.outer(WEIGHTS, WEIGHTS))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("row", "text"),
    [
        ([1, float("nan"), -1], r"NaN at index \(1, 1\)"),
        ([1, 1, float("inf")], r"infinite at index \(1, 2\)"),
        ([1, -1e-30, 1], r"negative at index \(1, 1\)"),
        ([0, 0, 0], "all zero in row 1"),
    ],
)
def test_bad_weights_are_caught_by_torchs_handlers_and_the_cores(row, text, count):
    with pytest.raises(RuntimeError, match=text) as caught:
        tc.multinomial(torch.tensor([[1.0, 1, 1], row]), count, allow_short=True)
    assert isinstance(caught.value, ValueError)


def test_out():
    out = torch.empty(0, dtype=torch.int64)
    assert tc.multinomial(torch.eye(3), 1, out=out) is out
    assert out.tolist() == [[0], [1], [2]]
    with pytest.raises(RuntimeError, match="int64"):
        tc.multinomial(WEIGHTS, 1, out=torch.empty(1))
    with pytest.raises(RuntimeError, match="zero"):
        tc.multinomial(torch.zeros(3, 3), 1, out=out)
    assert out.tolist() == [[0], [1], [2]]


def test_a_short_row_is_filled_up_with_distinct_zero_weights():
    rows = torch.tensor([[0.0, 1, 0, 3, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 1e-40]])
    short, full, single = tc.multinomial(rows.expand(9000, 3, 5), 4, allow_short=True).unbind(1)
    assert_follows(short[:, 0], rows[0])
    assert (short[:, :2].sum(1) == 4).all() and (short[:, 2:] == torch.tensor([0, 2])).all()
    assert_uniform(full[:, 3], 5)
    assert (single == torch.tensor([4, 0, 1, 2])).all()


def test_a_light_tail_keeps_its_share_and_its_resolution():
    weights = torch.cat([torch.tensor([0.99]), torch.full((10**6,), 1e-8)])
    tail = (draws := tc.multinomial(weights, 10**6, True))[draws > 0]
    assert abs(len(tail) - 10**4) < 500
    assert_uniform(tail % 16, 16)
