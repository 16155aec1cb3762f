import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torch_compat as tc
from tests.support.oracles import ordered_probabilities, sequence_codes
from tests.support.stats import assert_follows, assert_uniform
from tests.torch_compat.bridge.test_dlpack import VIEWS
from torch_compat import _tuning
from torch_compat._functional import multinomial

WEIGHTS = torch.tensor([1.0, 0.0, 2.0, 5.0])


@pytest.fixture(autouse=True, params=["in JAX", "on the host"])
def seeded(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(multinomial, "suits_host", lambda *_: request.param == "on the host")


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int32])
@pytest.mark.parametrize(("size", "count"), [(1013, 1), (1024, 1), (4099, 7)])
@pytest.mark.sweep
def test_a_few_draws_from_long_rows(size, count, dtype):
    weights = torch.randint(4, (size,)).to(dtype)
    weights[-1] = 200  # in the short last block
    rows = torch.stack([weights, weights.flip(0)]).repeat(500, 1, 1)
    draws = torch.cat([tc.multinomial(rows, count, True) for _ in range(60 // count)])
    assert_follows(draws[:, 0], weights.double())
    assert_follows(draws[:, 1], weights.flip(0).double())


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize(
    ("scale", "dtype"),
    [
        (2.0**125, torch.float32),
        (2.0**-149, torch.float32),
        (2.0**1021, torch.float64),
        (5e-324, torch.float64),
    ],
)
@pytest.mark.sweep
def test_long_rows_of_any_scale(scale, dtype, replacement):
    rows = (WEIGHTS.double() * scale).to(dtype).repeat(2000, 64)
    assert_follows(tc.multinomial(rows, 2, replacement)[:, 0] % 4, WEIGHTS)


def test_light_items_keep_their_order_once_the_heavy_one_is_gone():
    weights = torch.tensor([1e-320, 1e308, 3e-320, 0], dtype=torch.float64)
    draws = tc.multinomial(weights.expand(5000, 4), 2)
    assert (draws[:, 0] == 1).all()
    assert_follows(draws[:, 1], [1, 0, 3, 0])


@pytest.mark.parametrize("replacement", [True, False])
def test_tiles_are_independent_and_their_padding_is_never_drawn(replacement, monkeypatch):
    monkeypatch.setattr(_tuning, "TILE_SIZE", 2**17)
    weights = torch.zeros(67)
    weights[[0, 5, 66]] = torch.tensor([1.0, 2, 3])
    draws = tc.multinomial(weights.expand(3, 4001, 67), 3, replacement)[..., 0].ravel()
    assert_follows(draws[:4096] * 67 + draws[4096:8192], torch.outer(weights, weights))
    assert_follows(draws[8192:], weights)


@pytest.mark.parametrize(
    ("value", "count", "text"),
    [
        (float("nan"), 1, r"NaN at index \(2, 700, 66\)"),
        (-1e-45, 1, r"negative at index \(2, 700, 66\)"),
        (float("inf"), 3, r"infinite at index \(2, 700, 66\)"),
        (0, 3, r"3 were asked for, and 2 are drawable in row \(2, 700\)"),
    ],
)
def test_an_error_gives_its_place_in_the_whole_input(value, count, text, monkeypatch):
    monkeypatch.setattr(_tuning, "TILE_SIZE", 2**17)
    rows = torch.zeros(3, 1001, 67)
    rows[..., [0, 5, 66]] = 1
    rows[2, 700, 66] = value
    with pytest.raises(tc.SamplingError, match=text):
        tc.multinomial(rows, count)


@pytest.mark.parametrize("bad", [torch.tensor(1.0), torch.ones(3, 0)])
def test_there_must_be_categories(bad):
    with pytest.raises(tc.SamplingError, match="at least 1"):
        tc.multinomial(bad, 1)


def test_a_compiled_or_traced_call_draws_what_a_plain_one_does():
    def draw(weights):
        return tc.multinomial(weights, 50, True)

    compiled = torch.compile(draw, fullgraph=True, backend="eager")
    results = []
    for function in draw, compiled, make_fx(draw)(torch.ones(4)):
        torch.manual_seed(1)
        results.append(function(WEIGHTS).tolist())
    assert results[0] == results[1] == results[2]


def test_the_default_device_does_not_matter():
    long_row, short_row = torch.eye(1, 2**17)[0].roll(5), torch.eye(3)[2]
    with torch.device("meta"):
        assert tc.multinomial(long_row, 1).tolist() == [5]
        assert (tc.multinomial(short_row, 999, True) == 2).all()


def test_8_bit_floats():
    without_a_zero = torch.full((100,), 2.0**-126).to(torch.float8_e8m0fnu)
    assert_uniform(tc.multinomial(without_a_zero, 20_000, True), 100)
    with pytest.raises(tc.SamplingError, match="all zero"):
        tc.multinomial(torch.zeros(9).to(torch.float8_e4m3fn), 1)


def test_a_string_is_not_a_flag():
    with pytest.raises(TypeError, match="replacement"):
        tc.multinomial(WEIGHTS, 2, "no")


def test_many_draws_from_one_row_come_in_no_order():
    draws = tc.multinomial(WEIGHTS.expand(2, 4), 20_000, True)
    for first, second in draws, draws.view(2, -1, 2).unbind(-1):
        assert_follows(first * 4 + second, torch.outer(WEIGHTS, WEIGHTS))
