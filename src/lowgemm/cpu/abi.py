"""The structures through which the binding, the runtime and the kernels talk."""

from __future__ import annotations

import enum
from ctypes import Structure, c_double, c_float, c_int64, c_void_p
from typing import Annotated, Any

from lowgemm.cpu.codegen import Ref
from lowgemm.model import estimates
from lowgemm.model.geometry import MAX_DIMENSIONS, Slot

MAX_BATCH_AXES = MAX_DIMENSIONS - 2
SLOTS = Slot.PARAMETERS + 7  # with more, a `Job` would not fit the 4 KB frame that Windows allows

# A loop's job has no more batch axes than `INNER`. Its inner axes come next in the same lists, and
# from `INDEXED` on, a view has the size and the stride of each axis that its formula indexes.
INNER, INDEXED = 12, 20

# Taking the GIL back can cost the 5 ms for which another thread may keep it.
POLL_MS = 100


def _integers(*names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, c_int64) for name in names)


class Kind(enum.IntEnum):
    ARRAY = 0
    NUMBER = 1
    PACKED = 2


class Buffer(Structure):
    """An array as its owner has it."""

    _fields_ = (
        ("data", c_void_p),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("stride_unit", c_int64),  # in bytes
        *_integers("ndim", "itemsize", "kind"),
        ("code", c_int64),  # of its format; 0 for an empty slot
        ("width", c_int64),  # of its integers, unless it is of the kind `ARRAY`: see `scan.py`
        ("group", c_int64),  # of a packed matrix with scales
        ("part_stride", c_int64),  # of packed filters, from one group to the next
    )


class WindowSizes(Structure):
    """A `Convolution`. Pairs are for down and across."""

    _fields_ = (
        ("image", c_int64 * 4),
        *((name, c_int64 * 2) for name in ("window", "stride", "dilation", "before")),
        ("channels", c_int64),  # of a window
        ("sharing", c_int64),  # how far apart the nearest windows are that share columns
        *_integers("parts", "interleaved"),
        ("shape", c_int64 * 4),  # of the matrix of windows, and its strides in elements
        ("strides", c_int64 * 4),
        ("nothing", c_int64),  # always 0
    )


class Image(Structure):
    """What the source of a convolution's rows reads. Its channels are contiguous."""

    _fields_ = (
        ("sizes", WindowSizes),
        ("data", c_void_p),
        ("strides", c_int64 * 4),
        ("end", c_int64),  # the address after its last byte
        ("zeros", c_void_p),  # an int64 for each image, which its padding holds
        ("zeros_stride", c_int64),
    )


class View(Structure):
    """An array broadcast against the job. Strides are in bytes, and zero on axes of size 1."""

    _fields_ = (
        ("data", c_void_p),
        *_integers("down", "across"),
        ("item", c_int64),  # along the last batch axis
        ("batch", c_int64 * MAX_BATCH_AXES),
    )


class Scratch(Structure):
    """Where each buffer starts in a thread's scratch memory, and how its rows are spaced."""

    _fields_ = (
        *_integers("a", "b", "sums", "row_terms", "column_sums"),
        *_integers("for_method", "for_source"),
        ("line_stride", c_int64),  # of an operand packed as lines
        *_integers("sums_stride", "nbytes"),
    )


class Origin(Structure):
    """Which lines of an operand were packed."""

    _fields_ = (("first", c_void_p), ("start", c_int64))


class Notes(Structure):
    """The head of a thread's scratch: what it carries from task to task during one pass."""

    _fields_ = (
        ("packed", Origin),  # last, within one slab
        ("kept", Origin),  # rows of A, in all slabs
        ("unreported", c_int64),  # products
        ("series", c_int64),  # of the job that wrote them
    )


class Pass(Structure):
    """One driver's trip over all of a job's tasks. `Schedule` explains the fields."""

    _fields_ = (
        ("driver", c_void_p),
        ("transposed", c_int64),  # whether to run it as b.T @ a.T
        *_integers("mc", "nc", "kc", "mr", "nr", "band", "chunk"),
        *_integers("tasks_per_thread", "row_weight", "rows_first", "triangular"),
        ("scratch", Scratch),
    )


class Margins(Structure):
    _fields_ = tuple((name, c_float) for name in estimates.Margins._fields)


class Finding(Structure):
    """What an overflow check that stops a job has found."""

    _fields_ = (("stopped", c_int64), ("total", c_int64 * 4))  # a sum that does not fit


class Launch(Structure):
    """How to run every job of one kind. Python fills it in, and native code only reads it."""

    _fields_ = (
        # The overflow check, which runs only beyond `safe_depth`; the product; the mirroring of a
        # triangle. The list ends at a null.
        ("passes", c_void_p * 4),
        *_integers("safe_depth", "max_depth", "max_threads", "scratch_bytes"),
        ("team", c_void_p),  # `GOMP_parallel`, to run on that runtime's threads and not on ours
        ("products_per_thread", c_double),  # the least work that pays for a thread
        ("margins", Margins),
        ("finding", c_void_p),  # null unless some pass checks
        # A launch is for values of certain widths. Those for other widths follow it in a chain.
        ("measured", c_int64),  # a bit for each slot whose width counts
        ("scanners", c_void_p * Slot.PARAMETERS),
        ("widths", c_int64),  # a byte for each slot
        ("next", c_void_p),
        # For the binding: a new result's NumPy type, or null if there is none, and its converter.
        ("result_type", c_void_p),
        ("to_tensor", c_void_p),
    )


class Stop(enum.IntFlag):
    """Why a job was cancelled."""

    BY_POLL = 1
    MAY_NOT_FIT = 2  # an overflow check did not pass
    BAD_INDEX = 4
    NOT_FOR_THESE = 8  # a program was made for other inputs


TASKS = (
    ("run_task", c_void_p),  # a routine with the parameters of `workers.RunsTask`
    *_integers("tasks", "threads"),
    ("team", c_int64),  # as in `Launch`, or `pool.BORROWED`
    ("cancelled", c_int64),  # a `Stop`
    # Null, or what long work calls now and then with this structure and the products that it has
    # done since. It returns `cancelled`, and the last four fields are its own.
    ("poll", c_void_p),
    ("python", c_void_p),  # the caller's thread state
    *_integers("caller", "polled", "done"),
)


class Tasks(Structure):
    """The head of any work that threads share."""

    _fields_ = TASKS


class Job(Structure):
    """One multiplication, with all that it needs to run."""

    _fields_ = (
        *TASKS,
        *_integers("m", "n", "k"),
        ("launch", c_void_p),
        ("current", c_void_p),  # the `Pass` that is running
        ("transposed", c_int64),  # whether the sizes and views now stand for b.T @ a.T
        ("for_source", c_void_p),  # what the source of A's rows needs, in its own layout
        ("group", c_int64),  # how many values along K share a scale of B
        ("series", c_int64),  # if not 0, jobs with this number have one A, and keep its packed rows
        ("scratch", c_void_p),
        ("scratch_stride", c_int64),  # from one thread's to the next
        *_integers("row_blocks", "column_blocks", "item_blocks"),
        ("items", c_int64),  # the size of the last batch axis
        ("matrices", c_int64),  # in the whole batch
        ("rank", c_int64),  # how many batch axes there are
        ("slots", c_int64),  # one past the last slot in use
        ("batch", c_int64 * MAX_BATCH_AXES),
        ("views", View * SLOTS),
    )


class Block(Structure):
    """One task: the same rows and columns of some consecutive matrices of the batch."""

    _fields_ = (
        *_integers("row", "rows", "column", "columns", "items"),
        ("thread", c_int64),  # the index of the one that runs it
        ("matrix", c_void_p * SLOTS),  # each view's first matrix, at row 0 and column 0
    )


type TasksRef = Annotated[Ref, Tasks]
type JobRef = Annotated[Ref, Job]
type BlockRef = Annotated[Ref, Block]
