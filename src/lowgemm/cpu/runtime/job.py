"""Running a job from start to end. It needs no Python, so a list of jobs can run in one call."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.abi import JobRef, Launch, Pass
from lowgemm.cpu.codegen import Function, Ref, Routine, Target, Value
from lowgemm.cpu.runtime import pool, sharing, tasks
from lowgemm.model.formats import F64, I64
from lowgemm.model.geometry import Slot
from lowgemm.model.problem import TRANSPOSED_SLOTS


def worth(job: Ref, launch: Ref) -> Value:
    """How many threads the job would pay for."""
    products = job.m.to(F64) * job.n.to(F64) * job.k.max(1).to(F64) * job.matrices.to(F64)
    threads: Value = (products / launch.products_per_thread).min(pool.MAX_THREADS).to(I64)
    return threads


@dataclass(frozen=True)
class RunJob(Routine):
    """Takes a described job that has its launch, a result, a poll, a team and scratch.

    It leaves in `cancelled` whether the job was stopped. The job can then be run again.
    """

    run_task: tasks.RunTask
    share: sharing.Share

    @classmethod
    def of(cls, target: Target) -> RunJob:
        return cls(target, tasks.RunTask(target), sharing.Share.of(target))

    def imports(self) -> dict[str, int]:
        return pool.imports()

    def emit(self, f: Function, job: JobRef) -> None:
        launch, threads = Ref(f, job.launch, Launch), job.threads
        job.run_task, job.cancelled = f.address_of(self.run_task), f.constant(0)
        number = f.variable((job.k <= launch.safe_depth).to(I64))
        with f.when(job.matrices.ne(0) & job.m.ne(0) & job.n.ne(0)), f.repeat() as leave_if:
            job.current = launch.passes[number]
            leave_if(job.current.eq(0) | job.cancelled.ne(0))
            with f.when(Ref(f, job.current, Pass).transposed.ne(job.transposed)):
                _transpose(f, job)
            sharing.run(f, job, self.share, lambda: tasks.divide(f, job))
            job.threads = threads
            number.set(number + 1)


def _transpose(f: Function, job: Ref) -> None:
    """Restate the job as `Problem.transposed` restates its problem."""
    job.m, job.n, job.transposed = job.n, job.m, job.transposed ^ 1
    with f.when(job.slots.eq(Slot.B_ZERO)):
        job.slots += 1
    with f.loop(0, job.slots) as slot:
        view = job.views[slot]
        view.down, view.across = view.across, view.down
    for x, y in TRANSPOSED_SLOTS:
        first, second = job.views[x], job.views[y]
        for name in ("data", "down", "across", "item"):
            first[name], second[name] = second[name], first[name]
        with f.loop(0, job.rank) as axis:
            first.batch[axis], second.batch[axis] = second.batch[axis], first.batch[axis]
