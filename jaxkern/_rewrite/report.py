"""What `explain` returns."""

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxkern._core.notes import Note
from jaxkern._rewrite.rules.misses import PLAIN_ADAM


class Finding(NamedTuple):
    """One place in the program, which a forward pass runs `times` times."""

    note: Note
    kernel: bool
    source: str
    times: int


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
    """Prints as a table. What is off a kernel comes first, the largest at the top.

    `changes` are what `accelerate` did besides placing kernels. Their `op` is the name by which `skip` leaves them out.
    `matmuls` have the dtype of their operands as their `op`. Without `precision`, they are the large float32 ones.
    """

    entries: tuple[Entry, ...]
    changes: tuple[Entry, ...]
    heading: str
    matmuls: tuple[Entry, ...] = ()

    @classmethod
    def of(cls, findings: Iterable[Finding], heading: str) -> "Report":
        """Merges those that differ only by layer: in the numbers of the names and shapes that their reasons quote."""
        groups: dict[object, list[Finding]] = {}
        for each in findings:
            reason = re.sub(r"'[^' ]*'|\([\d, ]*\)", lambda quoted: re.sub(r"\d+", "", quoted[0]), each.note.reason)
            groups.setdefault((each.note.op, each.note.kind, each.kernel, each.source, reason), []).append(each)

        def size(group: list[Finding]) -> int:
            return sum(each.note.size * each.times for each in group)

        def entry(group: list[Finding]) -> Entry:
            note, kernel, source, times = max(group, key=lambda each: each.note.size)
            is_by_leaf = note.reason == PLAIN_ADAM
            return Entry(note.op, kernel, note.reason, source, times if is_by_leaf else sum(x.times for x in group))

        entries = [group for group in groups.values() if group[0].note.kind not in ("change", "matmul")]
        entries.sort(key=lambda group: (group[0].kernel, -size(group)))
        changes, matmuls = (
            tuple(entry(group) for group in groups.values() if group[0].note.kind == kind)
            for kind in ("change", "matmul")
        )
        return cls(tuple(map(entry, entries)), changes, heading, matmuls)

    def __repr__(self) -> str:
        rows = [("op", "count", "kernel", "source", "notes")]
        rows += [(e.op, str(e.count), "yes" if e.kernel else "no", _short(e.source), e.reason) for e in self.entries]
        lines = [self.heading, *(_aligned(rows) if self.entries else ["No op of jaxkern's, and nothing close to one."])]
        for title, entries in [
            ("Precision of the matmuls:", self.matmuls),
            ("Other changes by accelerate:", self.changes),
        ]:
            if entries:
                lines += [title, *_aligned([(e.op, str(e.count), _short(e.source), e.reason) for e in entries])]
        return "\n".join(lines)


def _aligned(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _short(source: str) -> str:
    return source.removeprefix(os.getcwd() + os.sep)
