import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import torch_compat as tc

BASE = torch.arange(12.0).reshape(3, 4)
VIEWS = {
    "sliced": BASE[1:, ::2],
    "offset": BASE.flatten()[1:],
    "transposed": BASE.T,
    "expanded": BASE[0].expand(3, 4),
    "negated view": torch.complex(BASE, BASE).conj().imag,
    "conjugated view": torch.complex(BASE, BASE).conj(),
    "requires_grad": BASE.clone().requires_grad_() * 2,
    "scalar": BASE[1, 1],
    "empty": BASE[:0],
    "bool": BASE > 3,
    "bfloat16": BASE.bfloat16(),
    "small int64": BASE.long(),
    "exact float64": BASE.double(),
}


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("name", VIEWS)
def test_any_view_keeps_its_values(name, copy):
    array = tc.to_jax(VIEWS[name], copy=copy)
    assert array.tolist() == tc.to_torch(array, copy=copy).tolist() == VIEWS[name].tolist()


@pytest.mark.parametrize(
    "tensor", [torch.tensor([2**32 + 7]), torch.tensor([1e-60, 0.1], dtype=torch.float64)]
)
def test_narrowing_is_never_silent(tensor):
    with pytest.raises(ValueError, match="cannot hold"):
        tc.to_jax(tensor)
    with jax.enable_x64():
        assert tc.to_jax(tensor).tolist() == tensor.tolist()


def test_writing_to_a_tensor_leaves_jax_arrays_alone():
    tensor, array = torch.ones(1024), jnp.ones(1024)
    imported = tc.to_jax(tensor)
    tensor.zero_()
    tc.to_torch(array).zero_()
    assert np.all(imported) and np.all(array)


def test_sharing_on_request():
    tensor = torch.ones(1024)
    array = tc.to_jax(tensor, copy=False)
    assert tc.to_torch(array, copy=False).data_ptr() == tensor.data_ptr()


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("shape", [(4, 5, 1), (1, 1, 3), (4, 1, 1)])
def test_an_axis_of_size_one_gives_the_usual_layout(shape, copy):
    image = torch.rand(shape).permute(2, 0, 1)
    compiled = jax.jit(jnp.negative).lower(jnp.zeros(image.shape)).compile()
    assert compiled(tc.to_jax(image, copy=copy)).tolist() == (-image).tolist()
