"""How a step's attention is cut into tasks: each is a few consecutive rows, to be done for each KV head.

A piece is some rows of one sequence. Neighbouring sequences that have most of their blocks in common put their pieces
in one task, which reads those blocks once.
"""

import numpy as np

from bulkhead_kernels.cpu.host import Array, allocating
from bulkhead_kernels.ops import BLOCK_SIZE


@allocating
def list_tasks(starts: Array, positions: Array, tables: Array, window: int, most_rows: int) -> tuple[Array, Array]:
    """The pieces, each (sequence, first row, end row), and the tasks, each (first piece, end piece, common blocks)."""
    room = starts[-1] // most_rows + len(starts)
    pieces, tasks = np.empty((room, 3), np.intp), np.empty((room, 3), np.intp)
    piece = task = reach = longest = 0  # of the latest task: the most blocks that it could share, and the most it has
    for sequence in range(len(starts) - 1):
        for row in range(starts[sequence], starts[sequence + 1], most_rows):
            end = min(row + most_rows, starts[sequence + 1])
            pieces[piece, 0], pieces[piece, 1], pieces[piece, 2] = sequence, row, end
            blocks = positions[row] // BLOCK_SIZE  # those that all its rows see whole, unless the window cuts them
            shareable = blocks if positions[end - 1] < window else 0
            common = 0
            if task and end - pieces[tasks[task - 1, 0], 1] <= most_rows:
                other = pieces[piece - 1, 0]
                while common < min(reach, shareable) and tables[sequence, common] == tables[other, common]:
                    common += 1
            piece += 1
            if 2 * common > max(longest, blocks):
                tasks[task - 1, 1], tasks[task - 1, 2] = piece, common
                reach, longest = common, max(longest, blocks)
            else:
                tasks[task, 0], tasks[task, 1], tasks[task, 2] = piece - 1, piece, 0
                task, reach, longest = task + 1, shareable, blocks
    return pieces, tasks[:task]
