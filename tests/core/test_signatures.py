"""Signatures and partitioning on their own, with kernels whose launch is plain jnp on one device's shards."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from jaxkern._core.op import Op
from jaxkern._core.signature import Signature
from tests.support import assert_close, make_mesh, normal

P = jax.P
MESH_SHAPE = {"a": 2, "b": 2}
on_each_kind_of_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


class Pair(NamedTuple):
    first: Any
    second: Any = None


@dataclasses.dataclass(frozen=True)
class Einsums(Op):
    """Each result is an einsum of both operands. An axis's name is one letter."""

    operands: Pair
    results: Pair
    launched: list = dataclasses.field(default_factory=list, compare=False)
    cache_key: object = dataclasses.field(default_factory=object)  # So that no launch comes from another test.

    def signature_for(self, operands):
        return Signature(*jax.tree.map(" ".join, (self.operands, self.results)))

    def reference(self, operands):
        splits = {}
        for names, x in zip(self.operands, operands, strict=True):
            splits = dict(zip(names, jax.typeof(x).sharding.spec, strict=True)) | splits
        sharding = jax.typeof(operands.first).sharding

        def einsum(names):
            out = sharding.update(spec=P(*map(splits.get, names))) if sharding.mesh.explicit_axes else None
            return jnp.einsum(f"{','.join(self.operands)}->{names}", *operands, out_sharding=out)

        return jax.tree.map(einsum, self.results)

    def launch(self, target, operands):
        self.launched.append(jax.tree.map(jnp.shape, operands))
        return self.reference(operands)


def run(op, kind, operands, specs, wrap=lambda f: f):
    mesh = make_mesh(kind, kind)
    placed = jax.device_put(operands, Pair(*(NamedSharding(mesh, spec) for spec in specs)))
    with jax.set_mesh(mesh):
        return jax.jit(wrap(lambda operands: op.apply("einsums", operands, "mosaic")))(placed)


def test_names_follow_ranks_absent_arrays_and_vmap():
    signature = Signature(Pair("*rows D", "D"), Pair("*rows", "D"))
    axes = signature.axes(Pair(np.ones((5, 2, 3, 4))), Pair(0, 0), vmap_axes=1)
    assert axes.operands == (("vmap0", "rows_0", "rows_1", "D"),)
    assert axes.results == (("vmap0", "rows_0", "rows_1"), ("vmap0", "D"))
    assert axes.summed_over({"vmap0": ("a",), "rows_1": ("b",)}) == [(), ("b",)]


def test_an_axis_is_split_evenly_and_a_mesh_axis_used_once():
    axes = Signature(Pair("m k", "n k"), "m n").axes(Pair(np.ones((4, 3)), np.ones((4, 3))), 0)
    assert axes.place([P("a", "b"), P("a")], [(4, 3)] * 2, MESH_SHAPE) == {"m": ("a",), "k": (), "n": ()}


def test_separate_groups_are_summed_only_into_a_total():
    operands = Pair(np.ones(4), np.ones(4))
    axes = Signature(Pair("*x", "*y"), Pair("*x", ""), separate=True).axes(operands, Pair(0, 0))
    placement = axes.place([P(("a", "b")), P("a")], [(4,)] * 2, MESH_SHAPE)
    assert placement == {"x_0": ("a", "b"), "y_0": ("a",)}
    assert axes.summed_over(placement) == [(), ("a", "b")]
    assert axes.replicas(placement, MESH_SHAPE) == (1, 2)


@on_each_kind_of_mesh
@pytest.mark.parametrize(
    ("specs", "local"), [((P(None, ("a", "b")), P()), (2, 2, 128)), ((P("a", "b"), P("a")), (1, 4, 128))]
)
def test_a_sum_for_each_example_covers_a_split_sequence(kind, specs, local):
    op = Einsums(Pair("bsD", "bD"), Pair("bsD", "bD"))
    got = run(op, kind, Pair(np.ones((2, 8, 128), np.float32), np.ones((2, 128), np.float32)), specs)
    np.testing.assert_array_equal(got.first, 1)
    np.testing.assert_array_equal(got.second, 8)
    assert op.launched[-1].first == local


@on_each_kind_of_mesh
@pytest.mark.parametrize("splits", list(itertools.permutations([None, "a", "b"])), ids=str)
def test_a_products_weight_gradient_and_its_bias(kind, splits):
    rows, k, n = splits
    op, operands = Einsums(Pair("rk", "rn"), Pair("kn", "n")), Pair(normal(0, (8, 4)), normal(1, (8, 6)))
    want = operands.first.T @ operands.second
    assert_close(run(op, kind, operands, (P(rows, k), P(rows, n))), (want, want.sum(0)), summed=True)
    assert op.launched[-1].first == (4 if rows else 8, 2 if k else 4)


@on_each_kind_of_mesh
def test_two_axes_on_one_mesh_axis_still_meet_in_full(kind):
    op, operands = Einsums(Pair("m", "n"), Pair("m", "")), Pair(normal(0, 4), normal(1, 6))
    want = operands.first * operands.second.sum()
    assert_close(run(op, kind, operands, (P("a"), P("a"))), (want, want.sum()), summed=True)


@on_each_kind_of_mesh
def test_a_vmapped_axis_is_not_summed(kind):
    op, operands = Einsums(Pair("rk", "r"), Pair("k")), Pair(normal(0, (2, 8, 4)), normal(1, (2, 8)))
    got = run(op, kind, operands, (P("a", "b"), P("a", "b")), jax.vmap)
    assert_close(got.first, np.einsum("vrk,vr->vk", *operands), summed=True)
