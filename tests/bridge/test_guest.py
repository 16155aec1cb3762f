"""Promise 6, in fresh processes."""

from tests.programs import run_code

PRELUDE = """
    import pickle, warnings, torch, torch_compat as tc
    from torch.utils.data import DataLoader

    class Drawing:
        def __getitem__(self, index):
            return tc.multinomial(torch.eye(3)[index], 1).item()

    def load_in_a_forked_worker():
        forked = {"num_workers": 1, "multiprocessing_context": "fork"}
        try:
            print(*DataLoader(Drawing(), None, sampler=range(3), **forked))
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
        tc.multinomial(torch.ones(9), 2)
        for replacement in True, False:
            sampler = tc.WeightedRandomSampler(torch.ones(9), 9, replacement, seed=0)
            sampler = pickle.loads(pickle.dumps(sampler.endless()))
            next(iter(DataLoader(range(9), 3, sampler=sampler, num_workers=2)))
    print(sum("JAX" in str(warning.message) for warning in caught), backends_are_initialized())
    print(torch.get_num_threads() == threads)
    """
    )
    assert printed.split() == ["0", "False", "True"]


def test_a_forked_worker_works_until_jax_has_run_and_then_fails_clearly():
    printed = run_code(
        PRELUDE
        + """
    load_in_a_forked_worker()
    tc.multinomial(torch.ones(9), 1)
    load_in_a_forked_worker()
    """
    )
    assert printed.splitlines() == ["0 1 2", "refused"]


def test_a_forked_worker_fails_clearly_after_the_users_own_jax_code():
    printed = run_code(PRELUDE + "    import jax; jax.numpy.ones(3) + 1; load_in_a_forked_worker()")
    assert printed.strip() == "refused"
