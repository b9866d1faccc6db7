"""Launch shapes for the passes of attention."""

import dataclasses

from jaxkern._engines.attention.plan import TILE, Plan
from jaxkern._gpu.boxes import BOX
from jaxkern._gpu.warpgroups import CONSUMERS

MAX_WIDTH = 256
_SHARED_BYTES = 227 * 1024  # What a block has on compute capability 9.0.
_ALIGNMENT = 1024  # Of each array in shared memory. The barriers and the schedule take three such.
_BOX_REGISTERS = 32  # Of a thread, for 64 by 64 floats.
_TILE_REGISTERS = 192  # For accumulators and scores. The rest of a thread's 240 hold weights, indices and row vectors.


def splits_key_pass(boxes: int) -> bool:
    """Whether so many boxes of keys and values need a launch each, to leave registers for the scores."""
    return boxes > 4


def plan(*, row_boxes: int, column_boxes: int, result_boxes: int, score_tiles: float, extras: list[int]) -> Plan:
    """The longest step that fits, with as many buffers as then do.

    Args:
        row_boxes, column_boxes, result_boxes: The widths of all the matrices of each kind, in boxes.
        score_tiles: How many float32 tiles of scores a step has in registers at once.
        extras: The bytes that a column takes in each of its other arrays in shared memory.
    """

    def fits(plan: Plan) -> bool:
        rows = plan.row_buffers * row_boxes * TILE + plan.result_boxes * CONSUMERS * BOX
        in_shared = rows * 2 * BOX + plan.stages * plan.step * column_boxes * 2 * BOX
        in_shared += _ALIGNMENT * (3 + sum(-(-plan.stages * plan.step * each // _ALIGNMENT) for each in extras))
        registers = (result_boxes + score_tiles * plan.step / BOX) * _BOX_REGISTERS
        return in_shared <= _SHARED_BYTES and registers <= _TILE_REGISTERS

    best = next(filter(fits, (Plan(step) for step in (128, 64))), Plan(32))
    for more in ({"result_boxes": 2}, {"stages": 3}, {"row_buffers": 2}, {"stages": 4}):
        best = larger if fits(larger := dataclasses.replace(best, **more)) else best
    return best
