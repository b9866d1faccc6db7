"""Arrays with enough rows for blocks to go round the ring. They are small enough to run under compute-sanitizer."""

import jax
import pytest

import jaxkern as jk
from tests import support
from tests.support import BF16, F32, normal

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [(20001, 201, BF16), (5003, 768, BF16), (1201, 2047, F32), (801, 4097, BF16), (700, 8192, BF16), (403, 16384, F32)],
)
def test_layer_norm(rows, width, dtype):
    """Odd sizes end within one of the 16-byte units that the ring copies."""
    args = normal(0, (rows, width), dtype), normal(1, width), normal(2, width)
    with jk.use_backend("mosaic"):
        both = support.with_gradients(jk.layer_norm)
        assert "cp.async" in support.cuda_text(both, args, jax.eval_shape(jk.layer_norm, *args))
        support.assert_matches_oracle(jk.layer_norm, lambda *args: support.norm_oracle(True, *args), *args)
