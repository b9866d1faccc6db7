"""What `explain` returns."""

import dataclasses
import os
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Entry:
    """The calls of one op on one line that fare alike.

    Attributes:
        reason: Why it is not on a kernel. If it is, anything else worth knowing.
        source: "file:line" in the user's code.
        count: Calls in one forward pass. The body of a scan counts once for each step, and that of a while loop once.
    """

    op: str
    kernel: bool
    reason: str
    source: str
    count: int


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. `changes` are what `accelerate` did besides placing kernels; they have no `op`."""

    entries: tuple[Entry, ...]
    changes: tuple[Entry, ...]
    heading: str

    def __repr__(self) -> str:
        rows = [("op", "count", "kernel", "source", "notes")]
        rows += [(e.op, str(e.count), "yes" if e.kernel else "no", _short(e.source), e.reason) for e in self.entries]
        lines = [self.heading, *(_aligned(rows) if self.entries else ["No op of jaxkern's, and nothing close to one."])]
        if self.changes:
            lines += [
                "Other changes by accelerate:",
                *_aligned([(str(e.count), _short(e.source), e.reason) for e in self.changes]),
            ]
        return "\n".join(lines)


def _aligned(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _short(source: str) -> str:
    return source.removeprefix(os.getcwd() + os.sep)
