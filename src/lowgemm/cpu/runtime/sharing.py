"""Sharing a job's tasks among threads.

They are dealt out in consecutive runs, so that a repeated call finds its data in the same core's
cache; a thread that runs out takes tasks from the others. The caller works too, and one that finds
the pool in use works alone.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lowgemm.cpu.abi import POLL_MS, TasksRef
from lowgemm.cpu.codegen import Function, Ref, Target, Value
from lowgemm.cpu.runtime.pool import (
    BORROWED,
    MAX_THREADS,
    THREAD_ID,
    State,
    UsesPool,
    ref,
    reserve,
)
from lowgemm.cpu.runtime.workers import (
    Dismiss,
    RunsTask,
    Work,
    Worker,
    prepare,
    signal,
    spin_while,
    vacate,
)
from lowgemm.model.formats import I32, I64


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
                spin_while(f, state, State.RUNNING)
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
            leave_if(f.call("PyThread_start_new_thread", THREAD_ID, worker, member.address).eq(-1))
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
