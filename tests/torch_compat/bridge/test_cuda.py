import pytest
import torch

import torch_compat as tc
from tests.support.programs import run_code
from tests.support.stats import assert_follows

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.long
def test_without_the_cuda_plugin_the_cpu_stands_in():
    printed = run_code("""
        from jaxlib import xla_client
        from jax._src.xla_bridge import backends_are_initialized
        from torch_compat._bridge.runtime import private_device
        xla_client.pjrt_plugin_loaded = lambda name: False
        print(private_device(0) is private_device(), backends_are_initialized())
    """)
    assert printed.split() == ["True", "False"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("platforms", "expected"),
    [
        ("", ["3", "1", "cpu", "1"]),
        ("cuda,cpu", ["3", "1", "cpu", "1"]),
        ("cpu", ["cpu"] * 3 + ["0"]),
    ],
)
def test_one_client_serves_each_gpu_that_jax_may_use(platforms, expected):
    code = """
        from unittest import mock
        from jaxlib import xla_client
        from torch_compat._bridge.runtime import private_device
        gpus = [mock.Mock(local_hardware_id=index, platform=index) for index in (1, 3)]
        xla_client.pjrt_plugin_loaded = xla_client.pjrt_plugin_initialized = lambda name: True
        make_client = xla_client.make_c_api_client = mock.Mock()
        make_client.return_value.local_devices.return_value = gpus
        print(*(private_device(index).platform for index in (3, 1, 0)), make_client.call_count)
    """
    assert run_code(code, JAX_PLATFORMS=platforms).split() == expected


@pytest.mark.long
def test_a_jax_that_has_moved_a_name_is_reported():
    printed = run_code("""
        import jax, jaxlib._jax
        del jaxlib._jax.dlpack_managed_tensor_to_buffer
        try:
            import torch_compat
        except ImportError as error:
            print(error)
    """)
    assert "does not work with JAX" in printed
    assert "dlpack_managed_tensor_to_buffer" in printed


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_results_lie_on_the_inputs_device(dtype):
    weights = torch.tensor([1, 0, 3], dtype=dtype, device="cuda", requires_grad=True)
    draws = tc.multinomial(weights, 20_000, True, generator=torch.Generator("cuda").manual_seed(0))
    assert_follows(draws.cpu(), [1, 0, 3])
    subset = tc.without_replacement(2, weights=weights)
    surrogate = tc.estimators.unordered_set(subset, subset.values)
    assert draws.device == surrogate.device == weights.device
    assert surrogate.item() == pytest.approx(1.5)


@needs_cuda
def test_work_is_ordered_with_torchs_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        weights = torch.zeros(1000, device="cuda")
        for index in range(5):
            torch.cuda._sleep(10**8)
            weights.zero_()[index] = 1
            assert tc.multinomial(weights, 1).item() == index


@needs_cuda
def test_jax_reserves_no_memory_and_index_samplers_leave_the_gpu_alone():
    printed = run_code("""
        import torch, torch_compat as tc
        from jax._src.xla_bridge import backends_are_initialized
        list(tc.WeightedRandomSampler([1, 2], 9))
        print(torch.cuda.is_initialized())
        weights = torch.ones(10**6, device="cuda")
        free = torch.cuda.mem_get_info()[0]
        tc.multinomial(weights, 9)
        print(free - torch.cuda.mem_get_info()[0] < 2**30, backends_are_initialized())
    """)
    assert printed.split() == ["False", "True", "False"]


@needs_cuda
def test_a_row_at_a_misaligned_address():
    rows = torch.eye(3, 50_257, device="cuda")
    assert rows[1].data_ptr() % 16
    assert tc.without_replacement(1, weights=rows[1]).values.item() == 1
    assert (tc.to_jax(rows[1], copy=False) * 2).sum() == 2


CUDA_DRAWS = {
    "multinomial": lambda x: tc.multinomial(x, 5),
    "transition": lambda x: tc.transition(x, torch.arange(30)),
    "chain": lambda x: tc.MarkovChain.from_matrix(x).simulate(0, 30),
    "subset": lambda x: tc.without_replacement(5, weights=x).values,
    "draws": lambda x: tc.with_replacement(5, logits=x).values,
    "joint": lambda x: tc.joint_without_replacement(5, logits=x[:3]).values,
    "search": lambda x: (
        tc.stochastic_beam_search(
            5, lambda s, t, i: (s, s), x[0], 3, start_token=x[0, 0].long()
        ).values
    ),
}


@needs_cuda
@pytest.mark.parametrize("draw", CUDA_DRAWS.values(), ids=CUDA_DRAWS)
def test_cuda_input_uses_the_cuda_generator_alone(draw):
    def draw_after(seed):
        torch.cuda.manual_seed(seed)
        return draw(torch.ones(30, 30, device="cuda")).tolist()

    cpu_state = torch.get_rng_state()
    assert draw_after(1) == draw_after(1) != draw_after(2)
    assert torch.equal(torch.get_rng_state(), cpu_state)
