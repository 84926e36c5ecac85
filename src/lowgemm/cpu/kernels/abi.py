"""The structures through which Python, the native entry and the kernels talk."""

from __future__ import annotations

import enum
from ctypes import Structure, c_double, c_float, c_int64, c_void_p

from lowgemm.model import estimates
from lowgemm.model.problem import MAX_DIMENSIONS, Layout, Problem

MAX_BATCH_AXES = MAX_DIMENSIONS - 2
MAX_STAGE_PARAMETERS = 5


class Slot(enum.IntEnum):
    """The arrays of a call. A stage's parameters take the slots from `STAGE` on."""

    A = 0
    B = 1
    OUT = 2
    A_ZERO = 3
    B_ZERO = 4
    BIAS = 5
    STAGE = 6


SLOTS = Slot.STAGE + MAX_STAGE_PARAMETERS


def layouts_by_slot(problem: Problem) -> tuple[Layout | None, ...]:
    fixed = (problem.a, problem.b, problem.out, problem.a_zero, problem.b_zero, problem.bias)
    return (*fixed, *problem.stage_parameters)


class View(Structure):
    """An array broadcast against the call. Strides are in bytes, and zero on axes of size 1."""

    _fields_ = (
        ("data", c_void_p),
        ("down", c_int64),
        ("across", c_int64),
        ("item", c_int64),  # along the last batch axis
        ("batch", c_int64 * MAX_BATCH_AXES),
    )


class Scratch(Structure):
    """Where each buffer starts in a thread's scratch memory, and how its rows are spaced."""

    _fields_ = (
        ("a", c_int64),
        ("b", c_int64),
        ("sums", c_int64),
        ("row_sums", c_int64),
        ("column_sums", c_int64),
        ("terms", c_int64),  # for a method's own use
        ("line_stride", c_int64),  # of an operand packed as lines
        ("sums_stride", c_int64),
        ("nbytes", c_int64),
    )


class Lines(Structure):
    """Which lines of an operand were packed."""

    _fields_ = (("source", c_void_p), ("start", c_int64))


class Notes(Structure):
    """The head of a thread's scratch: what it carries from task to task during one call."""

    _fields_ = (
        ("packed", Lines),  # last, within one slab
        ("kept", Lines),  # rows of A, in all slabs
        ("unreported", c_int64),  # products
    )


class Margins(Structure):
    _fields_ = tuple((name, c_float) for name in estimates.Margins._fields)


class Finding(Structure):
    """What an overflow check tells Python."""

    _fields_ = (("stopped", c_int64), ("total", c_int64 * 4))  # a sum that does not fit


class Launch(Structure):
    """How to run every call of one kind. Python fills it in; native code only reads it."""

    _fields_ = (
        ("driver", c_void_p),
        ("second_driver", c_void_p),  # if any, it runs on the same tasks once all are done
        ("result_type", c_void_p),  # null for a stage that stores no result
        ("transposed", c_int64),  # whether to run it as b.T @ a.T
        ("block_rows", c_int64),  # the largest task
        ("block_columns", c_int64),
        ("row_unit", c_int64),  # tasks start at multiples of these
        ("column_unit", c_int64),
        ("block_depth", c_int64),
        ("band", c_int64),  # rows that are packed and finished together
        ("tasks_per_thread", c_int64),
        ("row_weight", c_int64),  # how much more readily threads cut rows than columns
        ("rows_first", c_int64),  # whether a block of rows is finished before the next is begun
        ("team", c_void_p),  # `GOMP_parallel`, to run on that runtime's threads and not on ours
        ("products_per_thread", c_double),  # the least work that pays for a thread
        ("max_threads", c_int64),
        ("scratch", Scratch),
        ("max_depth", c_int64),  # beyond this K, a call is left to Python
        ("safe_depth", c_int64),  # beyond this K, `check` has to pass first
        ("check", c_void_p),  # another launch
        ("finding", c_void_p),  # null unless this launch checks, as the margins say
        ("margins", Margins),
    )


class Stop(enum.IntFlag):
    """Why a job was cancelled."""

    EXCEPTION = 1  # Python's, which is set
    MAY_NOT_FIT = 2  # an overflow check did not pass


TASKS = (
    ("run_task", c_void_p),  # takes this structure, a task, a seat, and 1 for the seat's first task
    ("tasks", c_int64),
    ("threads", c_int64),
    ("team", c_void_p),  # as in `Launch`
    ("poll", c_void_p),  # null unless the work is long; the next four fields are its own
    ("python", c_void_p),  # the caller's thread state
    ("caller", c_int64),
    ("polled", c_int64),  # when, in milliseconds
    ("done", c_int64),  # products, since then
    ("cancelled", c_int64),  # a `Stop`
)


class Tasks(Structure):
    """The head of any work that threads share."""

    _fields_ = TASKS


class Job(Structure):
    """One call."""

    _fields_ = (
        *TASKS,
        ("m", c_int64),
        ("n", c_int64),
        ("k", c_int64),
        ("launch", c_void_p),
        ("driver", c_void_p),
        ("scratch", c_void_p),
        ("scratch_stride", c_int64),  # from one thread's to the next
        ("row_blocks", c_int64),
        ("column_blocks", c_int64),
        ("item_blocks", c_int64),
        ("items", c_int64),  # the size of the last batch axis
        ("rank", c_int64),  # how many batch axes there are
        ("slots", c_int64),  # one past the last slot in use
        ("batch", c_int64 * MAX_BATCH_AXES),
        ("views", View * SLOTS),
    )


class Block(Structure):
    """One task: the same rows and columns of some consecutive matrices of the batch."""

    _fields_ = (
        ("row", c_int64),
        ("rows", c_int64),
        ("column", c_int64),
        ("columns", c_int64),
        ("items", c_int64),
        ("seat", c_int64),  # the number of the thread that runs it
        ("matrix", c_void_p * SLOTS),  # each view's first matrix, at row 0 and column 0
    )
