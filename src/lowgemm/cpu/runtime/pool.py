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
from collections.abc import Callable
from ctypes import Structure, c_int64, c_uint8, c_void_p
from dataclasses import dataclass
from typing import Annotated

from lowgemm.cpu import host
from lowgemm.cpu.abi import POLL_MS, TasksRef
from lowgemm.cpu.codegen import POINTER, Address, Function, Ref, Routine, Target, Value, compiler
from lowgemm.cpu.runtime import system
from lowgemm.model import forking
from lowgemm.model.formats import I32, I64

MAX_THREADS = 256
BORROWED = (
    1  # as a job's team: its threads are already here, and have the pool. See `borrowing.py`.
)

# About 60 us of `pause` on Zen and 150 us on Skylake: ten times what waking a thread costs, and
# enough to bridge the Python between two calls.
_SPINS = 4000
_LONG = I32 if sys.platform == "win32" else I64  # C's, which identifies a thread


class State(enum.IntEnum):
    IDLE = 0
    ASLEEP = 1
    ASSIGNED = 2
    RUNNING = 3
    AWAITED = 4  # running, and the caller is asleep until it ends
    DISMISSED = 5


class Member(Structure):
    """One thread's state; the first is the caller's. It fills a pair of cache lines."""

    _fields_ = (
        ("state", c_int64),
        ("job", c_void_p),
        ("next_task", c_int64),
        ("end_task", c_int64),
        ("index", c_int64),
        ("wake", c_void_p),  # two locks, held except to signal
        ("done", c_void_p),
        ("_padding", c_uint8 * 72),
    )


class Pool(Structure):
    _fields_ = (
        ("members", Member * MAX_THREADS),
        ("borrowed", Member * MAX_THREADS),  # the states of threads that stand in for the workers
        ("limit", c_int64),  # of threads for one call
        ("workers", c_int64),
        ("guests", c_int64),  # how many of another runtime's threads have joined
        ("in_use", c_void_p),  # a lock
        ("unwanted", c_int64),  # whether the workers are to end as soon as the pool is free
    )


@functools.cache
def _pool() -> Pool:
    """Once it exists, finding it takes no lock."""
    return _only_pool()


@forking.locked
@functools.cache
def _only_pool() -> Pool:
    address = system.permanent(ctypes.sizeof(Pool) + ctypes.sizeof(Member))
    pool = Pool.from_address(address + -address % ctypes.sizeof(Member))
    pool.limit, pool.in_use = min(host.default_threads(), MAX_THREADS), _new_lock()
    return pool


def _new_lock() -> int:
    return int(system.function("PyThread_allocate_lock", c_void_p)())


def imports() -> dict[str, int]:
    names = "allocate_lock acquire_lock acquire_lock_timed release_lock start_new_thread"
    functions = (f"PyThread_{name}" for name in (*names.split(), "get_thread_ident"))
    return {"pool": ctypes.addressof(_pool())} | system.addresses(functions)


def ref(f: Function) -> Ref:
    return Ref(f, f.symbol("pool"), Pool)


def this_thread(f: Function) -> Value:
    return f.call("PyThread_get_thread_ident", _LONG).to(I64)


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


def signal(f: Function, member: Ref, state: State) -> None:
    with f.when(f.atomic("xchg", member.field("state").address, state).eq(State.ASLEEP)):
        _release(f, member.wake)


class RunsTask(Routine):
    """What `Tasks.run_task` points to. `is_first` is 1 for a thread's first task of the work."""

    def emit(self, f: Function, work: Address, task: Value, thread: Value, is_first: Value) -> None:
        raise NotImplementedError


class UsesPool(Routine):
    def imports(self) -> dict[str, int]:
        return imports()


@dataclass(frozen=True)
class Work(UsesPool):
    """Run tasks of a job, as the thread with that index, until none is left."""

    def emit(self, f: Function, job: TasksRef, index: Value) -> None:
        is_first, threads = f.variable(1), job.threads
        with f.loop(0, threads) as distance, f.repeat() as leave_if:
            owner = ref(f).members[(index + distance) % threads]
            task = f.atomic("add", owner.field("next_task").address, 1)
            leave_if((task >= owner.end_task) | job.cancelled.ne(0))
            f.run_at(job.run_task, RunsTask, work=job, task=task, thread=index, is_first=is_first)
            is_first.set(0)


def serve(f: Function, work: Work, member: Ref) -> None:
    """Join each job that the member is assigned to, until it is dismissed."""
    state = member.field("state").address
    with f.repeat() as leave_if:
        _spin_while(f, state, State.IDLE)
        for assigned in f.either(f.compare_exchange(state, State.ASSIGNED, State.RUNNING)):
            if assigned:
                f.run(work, job=member.job, index=member.index)
                with f.when(f.atomic("xchg", state, State.IDLE).eq(State.AWAITED)):
                    _release(f, member.done)
            else:
                with f.when(f.compare_exchange(state, State.IDLE, State.ASLEEP)):
                    _acquire(f, member.wake)
                    # The caller may have finished alone; the next call is then likely soon.
                    _spin_while(f, state, State.IDLE)
        leave_if(f.atomic_load(state).eq(State.DISMISSED))


def prepare(f: Function, member: Ref, index: Value, fail_if: Callable[[Value], None]) -> None:
    """Make a member ready for a thread. That fails if there is no memory for its locks."""
    member.index, member.state = index, State.IDLE
    for name in ("wake", "done"):
        with f.when(member[name].eq(0)):
            member[name] = f.call("PyThread_allocate_lock", POINTER)
            fail_if(member[name].eq(0))
            _acquire(f, member[name])


def reserve(f: Function) -> Value:
    """Whether the pool was free. If so, it is the caller's until `vacate`."""
    return _acquire(f, ref(f).in_use, wait=False)


def vacate(f: Function, lock: Value, dismiss: Dismiss) -> None:
    """`lock` is `in_use` as it was when reserved: a forked child has a new one."""
    _release(f, lock)
    with f.when(f.atomic_load(ref(f).field("unwanted").address).ne(0)):
        f.run(dismiss)


@dataclass(frozen=True)
class Worker(UsesPool):
    """A worker's whole life."""

    work: Work

    def emit(self, f: Function, member: Annotated[Ref, Member]) -> None:
        serve(f, self.work, member)
        _release(f, member.done)


def on_whole_team(f: Function, team: Value, routine: Value, argument: Ref) -> None:
    """Asking OpenMP for a smaller team would make it end threads."""
    everyone = no_flags = f.constant(0, I32)
    f.call_address(team, None, routine, argument.address, everyone, no_flags)


@dataclass(frozen=True)
class Guest(UsesPool):
    """What each thread of another runtime's team does: take the next index, and work."""

    work: Work

    def emit(self, f: Function, job: TasksRef) -> None:
        index = f.atomic("add", ref(f).field("guests").address, 1)
        with f.when(index < job.threads):
            f.run(self.work, job=job, index=index)


@dataclass(frozen=True)
class Dismiss(UsesPool):
    """End the workers. If the pool is in use, its user does that when it is done.

    Waiting would deadlock in a signal handler, which runs in the middle of its own thread's call.
    """

    def emit(self, f: Function) -> None:
        pool = ref(f)
        f.atomic("xchg", pool.field("unwanted").address, 1)
        with f.when(reserve(f)):
            with f.loop(1, pool.workers + 1) as index:
                signal(f, pool.members[index], State.DISMISSED)
                _acquire(f, pool.members[index].done)
            pool.workers = pool.unwanted = 0
            _release(f, pool.in_use)


@dataclass(frozen=True)
class Share(UsesPool):
    """Run a job on `job.threads` threads, or on fewer if they are not to be had."""

    work: Work
    worker: Worker
    guest: Guest
    dismiss: Dismiss

    @classmethod
    def of(cls, target: Target) -> Share:
        work = Work(target)
        return cls(target, work, Worker(target, work), Guest(target, work), Dismiss(target))

    def emit(self, f: Function, job: TasksRef) -> None:
        pool = ref(f)
        team, in_use = job.team, pool.in_use
        with f.when(team.eq(0)):
            self._hire(f, pool, job.threads - 1)
            job.threads = job.threads.min(pool.workers + 1)
        threads = job.threads
        with f.loop(0, threads) as index:
            member = pool.members[index]
            member.next_task = job.tasks * index // threads
            member.end_task = job.tasks * (index + 1) // threads
        is_borrowed = team.eq(BORROWED)
        for are_waiting in f.either(team.eq(0) | is_borrowed):
            if are_waiting:
                first = is_borrowed.select(pool.borrowed.address, pool.members.address)
                self._run_on_workers(f, Ref(f, first, pool.members.ctype), job, threads)
            else:
                pool.guests = 0
                on_whole_team(f, team, f.address_of(self.guest), job)
        with f.when(~is_borrowed):
            vacate(f, in_use, self.dismiss)

    def _run_on_workers(self, f: Function, members: Ref, job: Ref, threads: Value) -> None:
        with f.loop(1, threads) as index:
            members[index].job = job.address
            signal(f, members[index], State.ASSIGNED)
        f.run(self.work, job=job, index=0)
        with f.loop(1, threads) as index:
            member = members[index]
            state = member.field("state").address
            # A worker that has not started yet is not waited for: its tasks have been done.
            with f.when(~f.compare_exchange(state, State.ASSIGNED, State.IDLE)):
                _spin_while(f, state, State.RUNNING)
                with f.when(f.compare_exchange(state, State.RUNNING, State.AWAITED)):
                    self._await(f, job, member)

    def _await(self, f: Function, job: Ref, member: Ref) -> None:
        timeout, uninterrupted = (job.poll.eq(0).select(-1, 1000 * POLL_MS), f.constant(0, I32))
        with f.repeat() as leave_if:
            leave_if(member.done.eq(0))  # in a child that a signal handler has just forked
            got = f.call("PyThread_acquire_lock_timed", I32, member.done, timeout, uninterrupted)
            leave_if(got.eq(1))
            with f.when(job.poll.ne(0)):
                f.call_address(job.poll, I64, job.address, 0)

    def _hire(self, f: Function, pool: Ref, wanted: Value) -> None:
        with f.repeat() as leave_if:
            leave_if(pool.workers >= wanted)
            member = pool.members[pool.workers + 1]
            prepare(f, member, pool.workers + 1, leave_if)
            worker = f.address_of(self.worker)
            leave_if(f.call("PyThread_start_new_thread", _LONG, worker, member.address).eq(-1))
            pool.workers += 1


def threads_for(f: Function, launch: Ref, worth: Value) -> Value:
    """`worth` is how many threads the work would pay for."""
    limit = launch.team.eq(0).select(ref(f).limit, MAX_THREADS)
    return worth.min(limit).min(launch.max_threads).max(1)


def run(f: Function, job: Ref, share: Share, divide: Callable[[], None]) -> None:
    """Run all of a job's tasks. `divide` counts them, once `job.threads` is settled."""
    reserved = f.variable(job.threads > 1)
    with f.when(reserved & job.team.ne(BORROWED)):
        reserved.set(reserve(f))  # `Share` vacates it
    job.threads = reserved.select(job.threads, 1)
    divide()
    for shared in f.either(reserved):
        if shared:
            f.run(share, job=job)
        else:
            with f.block() as leave_if, f.loop(0, job.tasks) as task:
                leave_if(job.cancelled.ne(0))
                is_first = task.eq(0).to(I64)
                f.run_at(job.run_task, RunsTask, work=job, task=task, thread=0, is_first=is_first)


def get_limit() -> int:
    return int(_pool().limit)


def set_limit(threads: int) -> None:
    _pool().limit = min(threads or host.default_threads(), MAX_THREADS)


def release() -> None:
    if _pool.cache_info().currsize and _pool().workers:
        compiler.function(Dismiss(Target()))()


def _forget_workers() -> None:
    """A forked child has none of them, and their locks may be in any state."""
    if _pool.cache_info().currsize:
        pool = _pool()
        for members in (pool.members, pool.borrowed):
            ctypes.memset(members, 0, ctypes.sizeof(members))
        pool.workers, pool.in_use, pool.unwanted = 0, _new_lock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
