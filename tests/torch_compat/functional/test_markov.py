import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.autograd import forward_ad
from torch.utils import data

import torch_compat as tc
from tests.jaxsample.markov.test_queries import CHANCES, COUNTS
from tests.support.stats import assert_follows

MATRIX = torch.tensor(CHANCES * [[1], [2], [3], [4]])
SHIFT = torch.eye(4).roll(1, 1)
each_size = pytest.mark.parametrize("count", [8, 80_000], ids=["host", "jax"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [4000, 100_000], ids=["host", "jax"])
def test_transition(count, dtype):
    states = torch.arange(count).reshape(2, -1) % 4
    successors = tc.transition(MATRIX.to(dtype), states)
    assert successors.dtype == torch.int64 and successors.shape == states.shape
    assert_follows(4 * states + successors, CHANCES)
    twins = [tc.transition(MATRIX, states, generator=torch.Generator()) for _ in range(2)]
    assert torch.equal(*twins) and not torch.equal(successors, tc.transition(MATRIX, states))


@each_size
def test_actions_masks_and_errors(count):
    states, matrix = torch.arange(count) % 4, torch.stack([SHIFT, SHIFT.T], 1)
    assert torch.equal(tc.transition(matrix, states, 1), (states - 1) % 4)
    matrix[2, 0] = 0
    moved = tc.transition(matrix, states, 0, where=states != 2)
    assert torch.equal(moved, torch.where(states == 2, 2, (states + 1) % 4))
    with pytest.raises(tc.SamplingError, match=r"all zero in row \(2, 0\)"):
        tc.transition(matrix, states, 0)
    with pytest.raises(tc.SamplingError, match="state is out of range: got -1 at position 0"):
        tc.transition(SHIFT, states - 1)
    with pytest.raises(TypeError, match="integers"):
        tc.transition(SHIFT, states.float())


def test_one_state_and_none():
    assert tc.transition(SHIFT.bfloat16(), 3).tolist() == 0
    assert tc.transition(SHIFT.tolist(), torch.zeros(0, 2, dtype=torch.int32)).shape == (0, 2)


def test_under_vmap():
    states = torch.arange(40_000).reshape(-1, 2) % 4
    step = torch.vmap(lambda x: tc.transition(MATRIX, x), randomness="different")
    assert_follows(4 * states + step(states), CHANCES)
    shared = torch.vmap(lambda _: tc.transition(MATRIX, 0), randomness="different")(states)
    assert_follows(shared, CHANCES[0])
    same = torch.vmap(lambda x: tc.transition(MATRIX, x), randomness="same")(
        torch.zeros(3, 99).long()
    )
    assert (same == same[0]).all() and len(same.unique()) == 3
    own_matrix = torch.vmap(tc.transition, (0, None), randomness="different")
    assert own_matrix(torch.stack([SHIFT, SHIFT.T]), torch.tensor([0, 2])).tolist() == [
        [1, 3],
        [3, 1],
    ]
    with_actions = torch.vmap(lambda m: tc.transition(m[:, None], 0, 0), randomness="different")
    assert with_actions(torch.stack([SHIFT, SHIFT.T])).tolist() == [1, 3]


def test_under_compile():
    step = torch.compile(lambda x: tc.transition(SHIFT, x) + 1, backend="aot_eager", fullgraph=True)
    assert step(torch.tensor([0, 3])).tolist() == [2, 1]


def step_many(_):
    return tc.transition(SHIFT, torch.zeros(9000, dtype=torch.int64)).sum()


@pytest.mark.filterwarnings("ignore:os.fork")
def test_in_a_forked_worker():
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    assert step_many(0) == 9000
    assert list(data.DataLoader([0], collate_fn=step_many, **options)) == [9000]


BUILDERS = {
    "matrix": tc.MarkovChain.from_matrix,
    "logits": lambda m, **options: tc.MarkovChain.from_logits(m.log(), **options),
    "coo": lambda m, **options: tc.MarkovChain.from_sparse(m.to_sparse(), **options),
    "csr": lambda m, **options: tc.MarkovChain.from_sparse(m.to_sparse_csr(), **options),
    "scipy": lambda m, **options: tc.MarkovChain.from_sparse(
        scipy.sparse.csr_array(m.numpy()), **options
    ),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.sweep
def test_a_prepared_chain(build):
    counts, states = torch.tensor(COUNTS).float(), torch.arange(40_000) % 4
    with pytest.raises(tc.SamplingError, match="in row 1"):
        build(counts)
    chain = build(counts, empty_rows="stay")
    counts.fill_(np.nan)
    assert_follows(4 * states + chain.step(states), CHANCES)
    np.testing.assert_allclose(chain.log_prob(states[:4, None], states[:4]).exp(), CHANCES, 1e-6)
    path = pickle.loads(pickle.dumps(chain)).simulate([0, 2], 300, generator=torch.Generator())
    times = chain.hitting_times([0, 2], 1, 300, generator=torch.Generator())
    assert path.dtype == times.dtype == torch.int64 and (path[-1] == 1).all()
    assert torch.equal(times, (path != 1).sum(0) + 1)


@pytest.mark.parametrize("name", ["matrix", "coo"])
def test_log_prob_is_differentiable_beside_sinks_and_impossible_steps(name):
    counts = torch.tensor(COUNTS).float().requires_grad_()
    log_probs = BUILDERS[name](counts, empty_rows="stay").log_prob([0, 1, 0, 9], [1, 1, 2, 0])
    np.testing.assert_allclose(log_probs.detach(), [np.log(0.25), 0, -np.inf, np.nan], 1e-6)
    log_probs[:2].sum().backward()
    expected = np.zeros((4, 4))
    expected[0] = np.array([0, 1, 0, 0]) - 0.25
    np.testing.assert_allclose(counts.grad, expected * (COUNTS > 0 if name == "coo" else 1), 1e-6)


def test_a_chain_that_is_being_fitted():
    logits = torch.zeros(3, 3, requires_grad=True)
    chain = tc.MarkovChain.from_logits(logits)
    with torch.no_grad():
        logits[:, 0] = 99
    assert_follows(chain.step(torch.zeros(9000, dtype=torch.int64)), [1, 1, 1])
    with pytest.raises(RuntimeError, match="inplace"):
        chain.log_prob(0, 1).backward()
    with pytest.raises(tc.SamplingError, match="negative"):
        tc.MarkovChain.from_matrix(logits - 1)
    empty = torch.zeros(3, 3).to_sparse().requires_grad_()
    assert tc.MarkovChain.from_sparse(empty, empty_rows="stay").log_prob(1, 1) == 0


def test_forward_mode_needs_no_requires_grad():
    with forward_ad.dual_level():
        chain = tc.MarkovChain.from_logits(forward_ad.make_dual(torch.zeros(2, 2), torch.eye(2)))
        assert forward_ad.unpack_dual(chain.log_prob(0, [0, 1])).tangent.tolist() == [0.5, -0.5]


def test_a_prepared_step_compiles_and_gives_a_tensor_of_its_own():
    chain, states = tc.MarkovChain.from_matrix(SHIFT), torch.tensor([0, 1, 2])
    compiled = torch.compile(lambda states: chain.step(states + 1) + 1, backend="aot_eager")
    assert compiled(states).tolist() == [3, 4, 1]
    assert chain.step(states).detach_().tolist() == [1, 2, 3]
