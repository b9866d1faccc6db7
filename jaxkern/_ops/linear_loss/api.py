"""The public linear loss."""

import dataclasses
from typing import Any

from jax.typing import ArrayLike

from jaxkern._core import partition
from jaxkern._core.backend import Backend, requested, why_not
from jaxkern._core.op import Composite
from jaxkern._ops.linear_loss import chunks, ops, reference
from jaxkern._ops.linear_loss.chunks import Operands, Rows


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transposed: bool = False,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    reduction: str = "none",
    weights: ArrayLike | None = None,
    chunk_size: int | None = None,
    return_argmax: bool = False,
    return_entropy: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`cross_entropy(x @ kernel + bias, labels)` in float32, with no pass over the logits beside the products.

    Args:
        x: `(..., width)`. If it has 16 bits, the kernel is cast to its dtype.
        kernel: `(width, classes)`.
        labels: `(...)`, integers.
        bias: `(classes,)`. It may hold -inf.
        transposed: The kernel is `(classes, width)`, as an embedding table is.
        ignore_index, label_smoothing, z_loss, softcap, temperature: As in `cross_entropy`.
        reduction: "none" gives each row's loss times its weight, and "sum" their sum. "mean" divides that by the
            sum of the weights of the rows that are not ignored, and gives 0 if that is 0.
        weights: `(...)`, numbers or booleans. 1 by default.
        chunk_size: The most rows whose logits exist at once. A few thousand keep the products fast.
            With "none", the backward pass makes the logits a second time.
        return_argmax: Returns `(loss, each row's class with the largest logit)`.
        return_entropy: Also returns each row's entropy, last. It has a gradient, and is neither weighted nor reduced.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> x, table = jnp.array([[1.0], [5.0]]), jnp.array([[1.0], [0.0]])
    >>> loss = jk.linear_cross_entropy(x, table, jnp.array([1, -100]), transposed=True, reduction="mean")
    >>> round(float(loss), 4)
    1.3133
    """
    options, operands, reducer = reference.checked(
        x,
        kernel,
        labels,
        bias=bias,
        transposed=transposed,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        temperature=temperature,
        reduction=reduction,
        weights=weights,
        chunk_size=chunk_size,
        return_argmax=return_argmax,
        return_entropy=return_entropy,
    )
    backend = requested(backend)  # A chunk's gradient is traced later, maybe outside a `use_backend`.
    if partition.device_count(operands) > 1:  # The devices then exchange 16 bits, as they would for `x @ kernel`.
        operands = operands._replace(matrix=operands.matrix.astype(operands.x.dtype))
    options, operands = ops.prepared(options, operands)

    def in_chunks(rows_of: chunks.RowsOf, size: int, operands: Operands) -> Rows:
        return _InChunks(rows_of, size).differentiable("xla" if why_not(backend) else backend, operands)

    return reducer.apply(lambda each: options.rows(each, ops.results(options, each, backend)), operands, in_chunks)


@dataclasses.dataclass(frozen=True)
class _InChunks(Composite):
    """Every row's results. Unlike its reference, it sums the matrix's gradient unrounded, and can be interpreted."""

    rows_of: chunks.RowsOf
    size: int

    def reference(self, operands: Operands) -> Rows:
        return chunks.checkpointed(self.rows_of, self.size, operands)

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[Rows, Operands]:
        return chunks.sweep(self.rows_of, self.size, operands)[0], operands

    def backward(self, backend: Backend, operands: Operands, cotangents: Rows, dtypes: Any) -> Operands:
        return chunks.sweep(self.rows_of, self.size, operands, cotangents._replace(argmax=None))[1]
