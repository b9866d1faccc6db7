"""Carries what a function changes in its arguments out of the trace that `accelerate` runs it in.

That is the state of linen and nnx modules, and the entries of dicts and lists. flax is used only if it is imported.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxkern._rewrite.tracing import unbound

type Thunk = Callable[[], Any]
type Transform = Callable[[Thunk], Any]  # Traces a function of no arguments, and gives its result.

_TAG = "jaxkern.accelerate"


def call(transform: Transform, fun: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`transform(lambda: fun(*args, **kwargs))`, where `fun` may change the objects that it is or is given."""
    if _is_running_linen_module(fun):
        fun = fun.__call__  # type: ignore[operator]
    fun, args, kwargs = unbound(fun, args, kwargs)
    transform = functools.partial(_with_containers, transform, list(_containers((*args, *kwargs.values()))))
    try:
        if args and _is_running_linen_module(args[0]):
            return _with_linen(transform, lambda module: fun(module, *args[1:], **kwargs), args[0])
        if _nnx_objects((fun, args, kwargs)):
            return _with_nnx(transform, (fun, args, kwargs))
        return transform(lambda: fun(*args, **kwargs))
    except Exception as error:
        if type(error).__name__ in ("TraceContextError", "JaxTransformError"):  # nnx's and linen's.
            error.add_note("jaxkern.accelerate traces its function: pass a module that changes as an argument of it.")
        raise


def _containers(items: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """The dicts and lists among the items, and inside those and tuples."""
    seen = set() if seen is None else seen
    for each in items:
        if isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            if not isinstance(each, tuple):
                yield each
            yield from _containers(each.values() if isinstance(each, dict) else each, seen)


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _identities(entries: dict[Any, Any]) -> dict[Any, int]:
    return {key: id(value) for key, value in entries.items()}


def _with_containers(transform: Transform, containers: list[Any], thunk: Thunk) -> Any:
    """The function writes tracers into the containers. Their arrays then take their place."""
    written: list[tuple[Any, Any]] = []

    def with_writes() -> Any:
        before = [{id(value): value for value in _entries(each).values()} for each in containers]
        result = thunk()
        for container, old in zip(containers, before, strict=True):
            written.extend((container, key) for key, value in _entries(container).items() if id(value) not in old)
        return result, [container[key] for container, key in written]

    result, values = transform(with_writes)
    for (container, key), value in zip(written, values, strict=True):
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(container[key])):
            container[key] = value
    return result


def _is_running_linen_module(x: Any) -> bool:
    """Whether it is inside its `init` or `apply`. One that was bound outside the current trace can only be read."""
    linen = sys.modules.get("flax.linen")
    if not linen or not isinstance(x, linen.Module) or x.scope is None:
        return False
    return x.scope.trace_level == sys.modules["flax.core.tracers"].current_trace()


def _with_linen(transform: Transform, method: Callable[[Any], Any], module: Any) -> Any:
    """A lifted transformation, built as linen builds its own. flax documents `pack`, but does not promise the rest."""
    from flax.core import lift
    from flax.linen import transforms

    def lifted(on_scopes: Callable[[Any], Any], scopes: Any) -> Any:
        def packed(make_scopes: Any, repack: Any, variables: Any, rngs: Any) -> Any:
            def thunk() -> Any:
                inner = make_scopes(variables, rngs)
                return on_scopes(inner), repack(inner)

            return transform(thunk)

        return lift.pack(packed, (True,), (True,), (True,))(scopes)

    return transforms.lift_direct_transform(lifted, (method,), module)


def _nnx_objects(tree: Any) -> list[Any]:
    if not (nnx := sys.modules.get("flax.nnx")):
        return []
    leaves = jax.tree.leaves(tree, is_leaf=nnx.graph.is_graph_node)
    return [x for x in leaves if nnx.graph.is_graph_node(x) and not isinstance(x, jax.Ref)]


def _with_nnx(transform: Transform, call: Any) -> Any:
    """Runs `call`, a function and its arguments, on copies of the nnx objects, and updates the originals."""
    nnx = sys.modules["flax.nnx"]

    def is_whole(x: Any) -> bool:
        return nnx.graph.is_graph_node(x) or not _nnx_objects(x)

    def is_variable(x: Any) -> bool:
        return isinstance(x, nnx.Variable)

    def bare_ref(x: Any) -> Any:
        return x.get_raw_value() if is_variable(x) and isinstance(x.get_raw_value(), jax.Ref) else x

    parts, tree = jax.tree.flatten(call, is_leaf=is_whole)
    objects = {i: x for i, x in enumerate(parts) if _nnx_objects(x)}

    def on_copies() -> Any:
        copies = nnx.from_tree(frozen, ctxtag=_TAG, is_inner=True)
        given = [copies.get(i, x) for i, x in enumerate(parts)]
        fun, args, kwargs = jax.tree.unflatten(tree, given)
        holders = [(each, _entries(each)) for each in _containers((*args, *kwargs.values())) if _nnx_objects(each)]
        before = [(each, jax.tree.flatten(nnx.split(each))) for each in copies.values()]
        result = fun(*args, **kwargs)
        if any(_identities(_entries(each)) != _identities(old) for each, old in holders):
            raise ValueError(
                "the function changes a dict or list that also holds an nnx object, and jaxkern.accelerate runs it on "
                "a copy of that; pass the two as separate arguments, or return the new values"
            )
        # One that is only read may belong to an outer trace, which flax would not let us write to.
        changed = [each for each, old in before if _differs(jax.tree.flatten(nnx.split(each)), old)]
        return nnx.to_tree((changed, result), ctxtag=_TAG)

    with nnx.update_context(_TAG):
        # A variable in a state would be copied with its Ref, and the writes to that would be lost.
        frozen = jax.tree.map(bare_ref, nnx.to_tree(objects, ctxtag=_TAG), is_leaf=is_variable)
        return nnx.from_tree(transform(on_copies), ctxtag=_TAG, is_inner=False)[1]


def _differs(new: tuple[list[Any], Any], old: tuple[list[Any], Any]) -> bool:
    """For the leaves and the structure of a tree, at two times."""
    return new[1] != old[1] or any(a is not b for a, b in zip(new[0], old[0], strict=True))
