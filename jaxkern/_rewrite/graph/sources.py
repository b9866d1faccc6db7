"""Which line of the user's code an equation comes from."""

import importlib.util
import os
import sysconfig
from typing import Any

from jax.extend.core import Jaxpr
from jax.extend.source_info_util import SourceInfo

# Models are built from these, so a line in one of them tells the user little.
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "equinox", "haiku", "keras", "haliax", "qwix", "einops", "jaxkern")
_SPECS = map(importlib.util.find_spec, _PACKAGES)
_LIBRARIES = tuple(os.path.dirname(spec.origin) + os.sep for spec in _SPECS if spec and spec.origin)
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def line(source: SourceInfo) -> str | None:
    """The innermost "file:line" that is in no library."""
    frames: Any = source.traceback.frames if source.traceback else ()
    return next((f"{frame.file_name}:{frame.line_num}" for frame in frames if _is_users(frame.file_name)), None)


def is_within(source: SourceInfo, package: str, function: str) -> bool:
    """Whether a function of this package and name, or one defined inside it, led to the equation."""
    frames: Any = source.traceback.frames if source.traceback else ()
    return any(function in frame.function_name and f"{os.sep}{package}{os.sep}" in frame.file_name for frame in frames)


def of_call(source: SourceInfo, body: Jaxpr) -> SourceInfo:
    """What the equations of a jitted function take over from its call.

    jit traces a function once, so the lines in a library's function lead back to its first caller, not to this one.
    """
    return SourceInfo(None if is_users_function(body) else source.traceback, source.name_stack)


def is_users_function(body: Jaxpr) -> bool:
    return _is_users(body.debug_info.func_src_info.partition(" at ")[2])


def inside(outer: SourceInfo | None, own: SourceInfo) -> SourceInfo:
    return own if outer is None else SourceInfo(outer.traceback or own.traceback, outer.name_stack + own.name_stack)


def _is_users(path: str) -> bool:
    in_python = (path.startswith(_STANDARD) and "-packages" not in path) or path.startswith("<frozen")
    return bool(path) and not in_python and not path.startswith(_LIBRARIES)
