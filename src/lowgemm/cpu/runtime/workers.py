"""Worker threads, which live in generated code and never touch Python objects."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from lowgemm.cpu.abi import TasksRef
from lowgemm.cpu.codegen import POINTER, Address, Function, Ref, Routine, Target, Value, compiler
from lowgemm.cpu.runtime.pool import (
    Member,
    State,
    UsesPool,
    has_workers,
    lock,
    ref,
    reserve,
    unlock,
)
from lowgemm.model.formats import I32

# About 60 us of `pause` on Zen and 150 us on Skylake: ten times what waking a thread costs, and
# enough to bridge the Python between two calls.
_SPINS = 4000


def spin_while(f: Function, state: Value, value: State) -> None:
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
        unlock(f, member.wake)


class RunsTask(Routine):
    """What `Tasks.run_task` points to. `is_first` is 1 for a thread's first task of the work."""

    def emit(self, f: Function, work: Address, task: Value, thread: Value, is_first: Value) -> None:
        raise NotImplementedError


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
        spin_while(f, state, State.IDLE)
        for assigned in f.either(f.compare_exchange(state, State.ASSIGNED, State.RUNNING)):
            if assigned:
                f.run(work, job=member.job, index=member.index)
                with f.when(f.atomic("xchg", state, State.IDLE).eq(State.AWAITED)):
                    unlock(f, member.done)
            else:
                with f.when(f.compare_exchange(state, State.IDLE, State.ASLEEP)):
                    lock(f, member.wake)
                    # The caller may have finished alone; the next call is then likely soon.
                    spin_while(f, state, State.IDLE)
        leave_if(f.atomic_load(state).eq(State.DISMISSED))


def prepare(f: Function, member: Ref, index: Value, fail_if: Callable[[Value], None]) -> None:
    """Make a member ready for a thread. That fails if there is no memory for its locks."""
    member.index, member.state = index, State.IDLE
    for name in ("wake", "done"):
        with f.when(member[name].eq(0)):
            member[name] = f.call("PyThread_allocate_lock", POINTER)
            fail_if(member[name].eq(0))
            lock(f, member[name])


def vacate(f: Function, in_use: Value, dismiss: Dismiss) -> None:
    """`in_use` is the lock that was reserved: a forked child has a new one."""
    unlock(f, in_use)
    with f.when(f.atomic_load(ref(f).field("unwanted").address).ne(0)):
        f.run(dismiss)


@dataclass(frozen=True)
class Worker(UsesPool):
    """A worker's whole life."""

    work: Work

    def emit(self, f: Function, member: Annotated[Ref, Member]) -> None:
        serve(f, self.work, member)
        unlock(f, member.done)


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
                lock(f, pool.members[index].done)
            pool.workers = pool.unwanted = 0
            unlock(f, pool.in_use)


def release() -> None:
    if has_workers():
        compiler.function(Dismiss(Target()))()
