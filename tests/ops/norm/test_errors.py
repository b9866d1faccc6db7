import jax
import jax.numpy as jnp
import pytest

import jaxkern as jk
import jaxkern.reference

pytestmark = pytest.mark.every_case

X = jnp.ones((2, 8))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scale": jnp.ones(7)}, ValueError, r"scale must have shape \(8,\); got shape \(7,\)"),
        ({"bias": jnp.ones((3, 8))}, ValueError, r"bias must have shape \(8,\)"),
        ({"gate": jnp.ones((2, 1))}, ValueError, r"gate must have shape \(8,\)"),
        ({"gate": jnp.ones(8, int)}, TypeError, "gate must have a real floating-point dtype"),
        # Under NumPy's rules, this would be one for each token.
        ({"x": jnp.ones((2, 2, 8)), "scale": X}, ValueError, r"each example of x, it would be \(2, 1, 8\) or"),
        ({"residual": jnp.ones(8)}, ValueError, r"residual must have shape \(2, 8\)"),
        ({"residual": None}, TypeError, "residual must be an array; got NoneType"),
        ({"x": jnp.float32(1)}, ValueError, "x must have at least 1 axis"),
        ({"x": X * 1j}, TypeError, "x must have a real floating-point dtype; got complex64"),
        ({"x": X.astype(int)}, TypeError, "x must have a real floating-point dtype; got int32"),
        ({"x": [1.0]}, TypeError, "x must be an array; got list"),
        ({"epsilon": -1e-6}, ValueError, "epsilon must be at least 0; got -1e-06"),
        ({"epsilon": float("nan")}, ValueError, "epsilon must be finite"),
        ({"epsilon": "1e-6"}, TypeError, "epsilon must be a real number"),
        ({"dtype": jnp.int8}, TypeError, "dtype must be a real floating-point dtype"),
        ({"scale_offset": 1.0}, ValueError, "scale_offset is added to scale"),
    ],
)
def test_bad_arguments_raise_alike_everywhere(arguments, error, message):
    arguments = {"x": X, "residual": X} | arguments
    for name in ("auto", "mosaic", "interpret", "xla"):
        with pytest.raises(error, match=message):
            jk.add_layer_norm(**arguments, backend=name)
    with pytest.raises(error, match=message):
        jaxkern.reference.add_layer_norm(**arguments)


def test_a_traced_epsilon_is_refused():
    with pytest.raises(TypeError, match="epsilon must be a constant"):
        jax.jit(lambda epsilon: jk.rms_norm(X, epsilon=epsilon))(1e-6)
