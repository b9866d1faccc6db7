import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxkern as jk
from jaxkern import _compat
from tests.support import cuda_kernels

pytestmark = pytest.mark.every_case

X = jnp.ones((4, 128))


def runs_kernel(**options):
    return cuda_kernels(lambda x: jk.rms_norm(x, **options), X) == ["rms_norm_forward"]


def test_the_argument_wins_over_the_block_which_wins_over_the_variable(monkeypatch):
    assert runs_kernel()
    monkeypatch.setenv("JAXKERN_BACKEND", "xla")
    assert not runs_kernel()
    with jk.use_backend("mosaic"):
        assert runs_kernel()
        assert not runs_kernel(backend="xla")
        with jk.use_backend("xla"):
            assert not runs_kernel()
        assert runs_kernel()
    assert not runs_kernel()


def test_a_change_of_backend_retraces():
    f = jax.jit(jk.rms_norm)
    with jk.use_backend("xla"):
        assert "callback" not in f.lower(X).as_text()
    with jk.use_backend("interpret"):
        assert "callback" in f.lower(X).as_text()


def test_unknown_names_say_where_they_came_from(monkeypatch):
    with pytest.raises(ValueError, match=r"backend must be one of .*got 'triton'"):
        jk.rms_norm(X, backend="triton")
    with pytest.raises(ValueError, match="got 'cuda'"), jk.use_backend("cuda"):
        pass
    monkeypatch.setenv("JAXKERN_BACKEND", "gpu")
    with pytest.raises(ValueError, match="JAXKERN_BACKEND must be one of"):
        jk.rms_norm(X)


def test_mosaic_does_not_fall_back_on_a_cpu():
    with pytest.raises(ValueError, match=r"(?i)cpu"):
        jk.rms_norm(jnp.ones((4, 128)), backend="mosaic")


@pytest.mark.slow
def test_importing_loads_neither_flax_nor_optax():
    code = "import sys, jaxkern; assert not {'flax', 'optax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_interpreter_that_is_too_old_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(_compat, "_JAX", (0, 11, 1))
    with pytest.raises(ValueError, match=r'backend cannot be "interpret": .* from JAX 0\.11\.2 on, .* Upgrade JAX'):
        jk.rms_norm(jax.numpy.ones(4), backend="interpret")
