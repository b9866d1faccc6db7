"""Keeps jit from pairing a donated array in host memory with a result in device memory, or the reverse.

Unless every argument is committed to a device, jit pairs by shape and dtype alone, and a pair across
two memories aborts the process when the program runs. Only a lowering rule gets to see the pairs.
"""

import collections
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir

_ALIAS, _MEMORY = "tf.aliasing_output", "mhlo.memory_kind"
_pair_p = Primitive("pair_donations_by_memory")


def pair_by_memory(x: jax.Array) -> jax.Array:
    """Returns `x`. The program that uses the result has its donations paired within each memory."""
    return _pair_p.bind(x)


def _lower(ctx: Any, x: ir.Value) -> list[ir.Value]:
    main = ctx.module_context.symbol_table["main"]
    if "arg_attrs" not in main.attributes or "res_attrs" not in main.attributes:
        return [x]
    arguments, results = (
        [{named.name: named.attr for named in each} for each in side] for side in (main.arg_attrs, main.result_attrs)
    )

    def kind(of: ir.Type, attributes: dict[str, Any]) -> tuple[str, str]:
        return str(of), attributes[_MEMORY].value if _MEMORY in attributes else "device"

    donated = [(kind(of, each), each) for of, each in zip(main.type.inputs, arguments, strict=True) if _ALIAS in each]
    result_kinds = list(map(kind, main.type.results, results))
    if any(own != result_kinds[each[_ALIAS].value] for own, each in donated):
        free: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
        for i, result_kind in enumerate(result_kinds):
            free[result_kind].append(i)
        for own, each in donated:
            index_type = each.pop(_ALIAS).type
            if free[own]:
                each[_ALIAS] = ir.IntegerAttr.get(index_type, free[own].popleft())
        main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in arguments])
    return [x]


_pair_p.def_impl(lambda x: x)
_pair_p.def_abstract_eval(lambda x: x)
ad.deflinear2(_pair_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_pair_p)
mlir.register_lowering(_pair_p, _lower)
