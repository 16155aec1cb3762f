"""Forking and JAX's own backends, in fresh processes."""

import pytest

from tests.support.programs import run_code

pytestmark = pytest.mark.long

PRELUDE = """
    import pickle, warnings, torch, torch_compat as tc
    from torch.utils.data import DataLoader

    class Drawing:
        def __getitem__(self, index):
            generator = torch.Generator().manual_seed(index)
            small = tc.multinomial(torch.ones(50), 5, generator=generator)
            large = tc.multinomial(torch.eye(9)[index], 10**6, True)  # in JAX, if it can run
            return [*small.tolist(), large[0].item()]

    class Sampling:
        def __getitem__(self, index):
            return sorted(tc.RandomSampler(range(index + 1)))[-1]

    def load(dataset, workers=1):
        context = "fork" if workers else None
        loader = DataLoader(
            dataset, None, sampler=range(3), num_workers=workers, multiprocessing_context=context
        )
        try:
            print(*loader)
        except RuntimeError as error:
            print("refused" if "forked after JAX had run" in str(error) else error)
"""


def test_a_dataloader_with_workers_gets_no_fork_warning():
    printed = run_code(
        PRELUDE
        + """
    from jax._src.xla_bridge import backends_are_initialized
    threads = torch.get_num_threads()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tc.multinomial(torch.ones(10**5), 2)
        for replacement in True, False:
            sampler = tc.WeightedRandomSampler(torch.ones(9), 9, replacement, seed=0)
            sampler = pickle.loads(pickle.dumps(sampler.endless()))
            next(iter(DataLoader(range(9), 3, sampler=sampler, num_workers=2)))
    print(sum("JAX" in str(warning.message) for warning in caught), backends_are_initialized())
    print(torch.get_num_threads() == threads)
    """
    )
    assert printed.split() == ["0", "False", "True"]


def test_in_a_forked_worker_multinomial_always_works_and_a_sampler_until_jax_has_run():
    printed = run_code(
        PRELUDE
        + """
    load(Sampling())
    load(Drawing(), workers=0)
    load(Drawing())
    load(Sampling())
    """
    )
    before, in_parent, in_worker, after = printed.splitlines()
    assert (before, after) == ("0 1 2", "refused")
    assert in_worker == in_parent and in_worker.endswith(", 2]")


def test_a_forked_worker_fails_clearly_after_the_users_own_jax_code():
    printed = run_code(PRELUDE + "    import jax; jax.numpy.ones(3) + 1; load(Sampling())")
    assert printed.strip() == "refused"
