"""Worker threads, which live in generated code and never touch Python objects.

A job's tasks are dealt out in consecutive runs, so that a repeated call finds its data in the same
core's cache; a thread that runs out takes tasks from the others. The caller works too, and one
that finds the pool in use works alone.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import Structure, c_int64, c_uint8, c_void_p
from dataclasses import dataclass

from lowgemm.cpu import host
from lowgemm.cpu.codegen import compiler
from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine, Target
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I32, I64, POINTER, Value
from lowgemm.cpu.kernels.abi import Tasks
from lowgemm.cpu.runtime import cpython, progress
from lowgemm.model import forking

MAX_THREADS = 256
_LONG = 200  # times the work that pays for a thread: about half a millisecond

# About 60 us of `pause` on Zen and 150 us on Skylake: ten times what waking a thread costs, and
# enough to bridge the Python between two calls.
_SPINS = 4000


class State(enum.IntEnum):
    IDLE = 0
    ASLEEP = 1
    ASSIGNED = 2
    RUNNING = 3
    AWAITED = 4  # running, and the caller is asleep until it ends
    DISMISSED = 5


class Seat(Structure):
    """One thread's place; the first is the caller's. It fills a pair of cache lines."""

    _fields_ = (
        ("state", c_int64),
        ("job", c_void_p),
        ("next_task", c_int64),
        ("end_task", c_int64),
        ("number", c_int64),
        ("wake", c_void_p),  # two locks, held except to signal
        ("done", c_void_p),
        ("_padding", c_uint8 * 72),
    )


class Pool(Structure):
    _fields_ = (
        ("seats", Seat * MAX_THREADS),
        ("limit", c_int64),  # of threads for one call
        ("workers", c_int64),
        ("guests", c_int64),  # seats taken by another runtime's threads
        ("in_use", c_void_p),  # a lock
        ("unwanted", c_int64),  # whether the workers are to end as soon as the pool is free
    )


@functools.cache
def _pool() -> Pool:
    address = cpython.permanent(ctypes.sizeof(Pool) + ctypes.sizeof(Seat))
    pool = Pool.from_address(address + -address % ctypes.sizeof(Seat))
    pool.limit = min(host.default_threads(), MAX_THREADS)
    return pool


def imports() -> dict[str, int]:
    names = (
        "allocate_lock",
        "acquire_lock",
        "acquire_lock_timed",
        "release_lock",
        "start_new_thread",
        "get_thread_ident",
    )
    with forking.lock:
        pool = ctypes.addressof(_pool())
    functions = [
        *(f"PyThread_{name}" for name in names),
        "PyEval_SaveThread",
        "PyEval_RestoreThread",
    ]
    return {"pool": pool} | cpython.addresses(functions)


def ref(f: Function) -> Ref:
    return Ref(f, f.symbol("pool"), Pool)


def _acquire(f: Function, lock: Value, wait: bool = True) -> Value:
    return f.call("PyThread_acquire_lock", I32, lock, f.constant(wait, I32)).ne(0)


def _release(f: Function, lock: Value) -> None:
    f.call("PyThread_release_lock", None, lock)


def _spin_while(f: Function, state: Value, value: State) -> None:
    """Wait a little for `state` to change."""
    spins = f.variable(0)
    with f.repeat() as leave_if:
        leave_if(f.atomic_load(state).ne(value) | (spins >= _SPINS))
        if f.target.architecture == "x86_64":
            f.call("llvm.x86.sse2.pause", None)
        elif f.target.architecture == "aarch64":  # `yield` takes no time on most Arm cores
            f.call("llvm.aarch64.isb", None, f.constant(15, I32))
        spins.set(spins + 1)


def _signal(f: Function, seat: Ref, state: State) -> None:
    with f.when(f.atomic("xchg", seat.member("state").address, state).eq(State.ASLEEP)):
        _release(f, seat.wake)


@dataclass(frozen=True)
class Work(Routine):
    """Run tasks of a job, from the given seat, until none is left."""

    parameters = (POINTER, I64)

    def imports(self) -> dict[str, int]:
        return imports()

    def emit(self, f: Function, job_address: Value, number: Value) -> None:
        job, seats = Ref(f, job_address, Tasks), ref(f).seats
        is_first, threads = f.variable(1), job.threads
        with f.loop(0, threads) as distance, f.repeat() as leave_if:
            owner = seats[(number + distance) % threads]
            task = f.atomic("add", owner.member("next_task").address, 1)
            leave_if((task >= owner.end_task) | job.cancelled.ne(0))
            f.call_address(job.run_task, None, job_address, task, number, is_first)
            is_first.set(0)


@dataclass(frozen=True)
class Worker(Routine):
    """A worker's whole life."""

    work: Work

    parameters = (POINTER,)

    def imports(self) -> dict[str, int]:
        return imports()

    def emit(self, f: Function, address: Value) -> None:
        seat = Ref(f, address, Seat)
        state = seat.member("state").address
        with f.repeat() as leave_if:
            _spin_while(f, state, State.IDLE)
            for assigned in f.either(f.compare_exchange(state, State.ASSIGNED, State.RUNNING)):
                if assigned:
                    f.run(self.work, seat.job, seat.number)
                    with f.when(f.atomic("xchg", state, State.IDLE).eq(State.AWAITED)):
                        _release(f, seat.done)
                else:
                    with f.when(f.compare_exchange(state, State.IDLE, State.ASLEEP)):
                        _acquire(f, seat.wake)
                        # The caller may have finished alone; the next call is then likely soon.
                        _spin_while(f, state, State.IDLE)
            leave_if(f.atomic_load(state).eq(State.DISMISSED))
        _release(f, seat.done)


@dataclass(frozen=True)
class Guest(Routine):
    """What each thread of another runtime's team does: take the next seat, and work."""

    work: Work

    parameters = (POINTER,)

    def imports(self) -> dict[str, int]:
        return imports()

    def emit(self, f: Function, job_address: Value) -> None:
        number = f.atomic("add", ref(f).member("guests").address, 1)
        with f.when(number < Ref(f, job_address, Tasks).threads):
            f.run(self.work, job_address, number)


@dataclass(frozen=True)
class Dismiss(Routine):
    """End the workers. If the pool is in use, its user does that when it is done.

    Waiting would deadlock in a signal handler, which runs in the middle of its own thread's call.
    """

    parameters = ()

    def imports(self) -> dict[str, int]:
        return imports()

    def emit(self, f: Function) -> None:
        pool = ref(f)
        f.atomic("xchg", pool.member("unwanted").address, 1)
        with f.when(_acquire(f, pool.in_use, wait=False)):
            with f.loop(1, pool.workers + 1) as number:
                _signal(f, pool.seats[number], State.DISMISSED)
                _acquire(f, pool.seats[number].done)
            pool.workers = pool.unwanted = 0
            _release(f, pool.in_use)


@dataclass(frozen=True)
class Share(Routine):
    """Run a job on `job.threads` threads, or on fewer if they are not to be had."""

    work: Work
    worker: Worker
    guest: Guest
    dismiss: Dismiss

    parameters = (POINTER,)

    def imports(self) -> dict[str, int]:
        return imports()

    def emit(self, f: Function, job_address: Value) -> None:
        job, pool = Ref(f, job_address, Tasks), ref(f)
        team, in_use = job.team, pool.in_use
        with f.when(team.eq(0)):
            self._hire(f, pool, job.threads - 1)
            job.threads = job.threads.min(pool.workers + 1)
        threads = job.threads
        with f.loop(0, threads) as number:
            seat = pool.seats[number]
            seat.job, seat.next_task = job_address, job.tasks * number // threads
            seat.end_task = job.tasks * (number + 1) // threads
        for own in f.either(team.eq(0)):
            if own:
                self._run_on_workers(f, pool, job_address, threads)
            else:  # with its whole team, since a smaller one would make it end threads
                pool.guests, everyone = 0, f.constant(0, I32)
                f.call_address(
                    team, None, f.address_of(self.guest), job_address, everyone, everyone
                )
        _release(f, in_use)
        with f.when(f.atomic_load(pool.member("unwanted").address).ne(0)):
            f.run(self.dismiss)

    def _run_on_workers(self, f: Function, pool: Ref, job_address: Value, threads: Value) -> None:
        with f.loop(1, threads) as number:
            _signal(f, pool.seats[number], State.ASSIGNED)
        f.run(self.work, job_address, 0)
        with f.loop(1, threads) as number:
            seat = pool.seats[number]
            state = seat.member("state").address
            # A worker that has not started yet is not waited for: its tasks have been done.
            with f.when(~f.compare_exchange(state, State.ASSIGNED, State.IDLE)):
                _spin_while(f, state, State.RUNNING)
                with f.when(f.compare_exchange(state, State.RUNNING, State.AWAITED)):
                    self._await(f, Ref(f, job_address, Tasks), seat)

    def _await(self, f: Function, job: Ref, seat: Ref) -> None:
        timeout, uninterrupted = (
            job.poll.eq(0).select(-1, 1000 * progress.INTERVAL_MS),
            f.constant(0, I32),
        )
        with f.repeat() as leave_if:
            leave_if(seat.done.eq(0))  # in a child that a signal handler has just forked
            leave_if(
                f.call("PyThread_acquire_lock_timed", I32, seat.done, timeout, uninterrupted).eq(1)
            )
            with f.when(job.poll.ne(0)):
                f.call_address(job.poll, I64, job.address, 0)

    def _hire(self, f: Function, pool: Ref, wanted: Value) -> None:
        with f.repeat() as leave_if:
            leave_if(pool.workers >= wanted)
            seat = pool.seats[pool.workers + 1]
            seat.number, seat.state = pool.workers + 1, State.IDLE
            for name in ("wake", "done"):
                with f.when(seat[name].eq(0)):
                    seat[name] = f.call("PyThread_allocate_lock", POINTER)
                    leave_if(seat[name].eq(0))
                    _acquire(f, seat[name])
            # The result is a C long, which has 32 bits on Windows.
            ident = I32 if sys.platform == "win32" else I64
            started = f.call(
                "PyThread_start_new_thread", ident, f.address_of(self.worker), seat.address
            )
            leave_if(started.eq(-1))
            pool.workers += 1


def threads_for(f: Function, job: Ref, worth: Value) -> Value:
    """`worth` is how many threads the work would pay for."""
    return worth.min(job.team.eq(0).select(ref(f).limit, MAX_THREADS)).max(1)


@contextmanager
def working(f: Function, job: Ref, worth: Value, poll: progress.Poll) -> Iterator[None]:
    """Where `run` may be called: without the GIL unless the work is brief, and polling if long."""
    pool = ref(f)
    with f.when((job.threads > 1) & pool.in_use.eq(0)):  # under the GIL, so only one thread does
        pool.in_use = f.call("PyThread_allocate_lock", POINTER)
    job.poll, job.cancelled = cpython.null(f), 0
    with cpython.without_gil(f, worth > 0) as python:
        with f.when(worth >= _LONG):
            job.poll, job.python, job.caller = f.address_of(poll), python, progress.this_thread(f)
            job.polled = job.done = 0
        yield


def run(f: Function, job: Ref, share: Share, divide: Callable[[], None]) -> None:
    """Run all of a job's tasks. `divide` counts them, once `job.threads` is settled."""
    pool = ref(f)
    reserved = f.variable((job.threads > 1) & pool.in_use.ne(0))
    with f.when(reserved):
        reserved.set(_acquire(f, pool.in_use, wait=False))  # `Share` releases it
    job.threads = reserved.select(job.threads, 1)
    divide()
    for shared in f.either(reserved):
        if shared:
            f.run(share, job.address)
        else:
            with f.block() as leave_if, f.loop(0, job.tasks) as task:
                leave_if(job.cancelled.ne(0))
                f.call_address(job.run_task, None, job.address, task, 0, task.eq(0).to(I64))


def get_limit() -> int:
    with forking.lock:
        return int(_pool().limit)


def set_limit(threads: int) -> None:
    with forking.lock:
        _pool().limit = min(threads or host.default_threads(), MAX_THREADS)


def release() -> None:
    if _pool.cache_info().currsize and _pool().in_use:
        ctypes.CFUNCTYPE(None)(compiler.address(Dismiss(Target())))()


def _forget_workers() -> None:
    """A forked child has none of them, and their locks may be in any state."""
    if _pool.cache_info().currsize:
        pool = _pool()
        ctypes.memset(pool.seats, 0, ctypes.sizeof(pool.seats))
        pool.workers, pool.in_use, pool.unwanted = 0, None, 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
