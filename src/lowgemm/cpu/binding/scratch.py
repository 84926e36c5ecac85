"""Scratch memory, kept between calls.

The native entry takes an arena out of `arenas` for a call and puts it back after, both under the
GIL. An arena is an ordinary array, so one that is dropped in mid-call lives until the call ends.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lowgemm.cpu.abi import Launch
from lowgemm.cpu.binding import cpython
from lowgemm.cpu.binding.cpython import NdArray, decref, incref
from lowgemm.cpu.codegen import CACHE_LINE, POINTER, Function, Ref, Value
from lowgemm.cpu.operands.packed import aligned
from lowgemm.cpu.runtime import overlap
from lowgemm.model.formats import I32, I64, Array

MAX_ARENAS = 64  # callers beyond this many at once allocate their own each time

# Between threads' parts. Hardware prefetches several rows past the end of a buffer, and would take
# the next thread's lines away from it: that doubles some times where cores share no cache.
GAP = 64 << 10
_MOST_KEPT_BYTES = 1 << 30  # only a model on a huge batch needs more

# NumPy asks Linux for huge pages from 4 MB up. In one, a packed block fills L2 evenly and takes
# a single TLB entry.
_HUGE_PAGE = 2 << 20

arenas: list[Array | None] = [None] * MAX_ARENAS


def _new_arena(nbytes: int) -> Array:
    if nbytes <= 128 << 10:
        return aligned(128 << 10)
    return aligned(-(-nbytes // _HUGE_PAGE) * _HUGE_PAGE, _HUGE_PAGE)


def release() -> None:
    arenas[:] = [None] * MAX_ARENAS


def imports() -> dict[str, int]:
    functions = cpython.addresses(["PyList_GetItem", "PyList_SetItem", "PyLong_FromLongLong"])
    return cpython.identities(arenas=arenas, new_arena=_new_arena) | functions


def align(address: Value) -> Value:
    return address + (-address.to(I64) & (CACHE_LINE - 1))


@contextmanager
def lent(
    f: Function,
    job: Ref,
    request: Ref,
    workspace: Value,
    decline_if: Callable[[Value], None],
    checked: Callable[[Value], Value],
) -> Iterator[None]:
    """Give the job scratch for the length of the body: the caller's workspace, or an arena."""
    launch, arena, none = Ref(f, job.launch, Launch), f.variable(cpython.null(f)), f.symbol("none")
    with f.when(workspace.ne(none)):  # Python has made it flat bytes, on some device
        decline_if(~cpython.is_array(f, workspace))
        array = Ref(f, workspace, NdArray)
        start = array.data.to(I64)
        decline_if(overlap.meets(f, request, job.slots, start, start + f.load(array.shape)))
    # A caller's workspace is sized for the product alone, so a check does not use it.
    for given in f.either(workspace.ne(none) & launch.finding.eq(0)):
        if given:
            room = (f.load(array.shape) - CACHE_LINE).max(0)
            job.scratch, job.scratch_stride = align(array.data), launch.scratch_bytes
            job.threads = job.threads.min(room // launch.scratch_bytes)
            decline_if(job.threads.eq(0))
            continue
        job.scratch_stride = launch.scratch_bytes + GAP
        arena.set(take(f, job.scratch_stride * job.threads - GAP, checked))
        job.scratch = Ref(f, arena, NdArray).data
    yield
    with f.when(arena.ne(0)):
        give_back(f, arena)


def take(f: Function, nbytes: Value, checked: Callable[[Value], Value]) -> Value:
    """An arena of at least that size."""
    arena = f.variable(cpython.null(f))
    for index, item in _first_arena(f, empty=False):
        with f.when(f.load(Ref(f, item, NdArray).shape) >= nbytes):
            arena.set(incref(f, item))
        f.call("PyList_SetItem", I32, f.symbol("arenas"), index, incref(f, f.symbol("none")))
    with f.when(arena.eq(0)):
        size = checked(f.call("PyLong_FromLongLong", POINTER, nbytes))
        arena.set(f.call("PyObject_CallOneArg", POINTER, f.symbol("new_arena"), size))
        decref(f, size)
        checked(arena)
    return arena.get()


def give_back(f: Function, arena: Value) -> None:
    with f.when(f.load(Ref(f, arena, NdArray).shape) <= _MOST_KEPT_BYTES):
        for index, _ in _first_arena(f, empty=True):
            f.call("PyList_SetItem", I32, f.symbol("arenas"), index, incref(f, arena))
    decref(f, arena)


def _first_arena(f: Function, empty: bool) -> Iterator[tuple[Value, Value]]:
    """Generate the body for the first place in the list that is empty, or that is not."""
    with f.block() as leave_if, f.loop(0, MAX_ARENAS) as index:
        item = f.call("PyList_GetItem", POINTER, f.symbol("arenas"), index)
        found = item.eq(f.symbol("none")) if empty else item.ne(f.symbol("none"))
        with f.when(found):
            yield index, item
        leave_if(found)
