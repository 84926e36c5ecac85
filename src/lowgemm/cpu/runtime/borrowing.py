"""Keeping another runtime's threads for a whole list of jobs.

OpenMP ends a parallel region only when every thread of its team has been through it. With a region
for each job, a thread that another process keeps from its core would hold up every job. So the list
takes one region. In it, the team's threads act as our workers do, and a late one is not waited for.
"""

from __future__ import annotations

from ctypes import Structure, c_int64, c_void_p
from dataclasses import dataclass
from typing import Annotated

from lowgemm.cpu.abi import TasksRef
from lowgemm.cpu.codegen import Address, Function, Ref, Target, Value
from lowgemm.cpu.runtime import pool, sharing, workers
from lowgemm.model.formats import I64


class _Loan(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("routine", "work", "argument")),
        *((name, c_int64) for name in ("caller", "threads", "arrived", "result")),
    )


@dataclass(frozen=True)
class _TakePart(pool.UsesPool):
    """What each thread of the team does. The caller runs the list, and the others serve it."""

    work: workers.Work

    def emit(self, f: Function, loan: Annotated[Ref, _Loan]) -> None:
        members = pool.ref(f).borrowed
        with f.when(pool.this_thread(f).eq(loan.caller)):
            loan.result = f.call_address(loan.routine, I64, loan.work, loan.argument)
            with f.loop(1, loan.threads) as index:
                workers.signal(f, members[index], pool.State.DISMISSED)
            f.ret()
        index = f.atomic("add", loan.field("arrived").address, 1) + 1
        with f.when(index < loan.threads):
            workers.serve(f, self.work, members[index])


@dataclass(frozen=True)
class Borrow(pool.UsesPool):
    """Returns `routine(work, argument)`, whose jobs use `work.team` and at most `threads`."""

    take_part: _TakePart
    dismiss: workers.Dismiss

    returns = I64

    @classmethod
    def of(cls, target: Target) -> Borrow:
        return cls(target, _TakePart(target, workers.Work(target)), workers.Dismiss(target))

    def emit(
        self, f: Function, work: TasksRef, threads: Value, routine: Address, argument: Address
    ) -> None:
        team, in_use = work.team, pool.ref(f).in_use
        with f.when(team.ne(0) & (threads > 1)), f.when(pool.reserve(f)):
            with f.block() as give_up_if:
                with f.loop(1, threads) as index:
                    workers.prepare(f, pool.ref(f).borrowed[index], index, give_up_if)
                loan, work.team = Ref.on_stack(f, _Loan), pool.BORROWED
                loan.routine, loan.work, loan.argument = routine, work.address, argument
                loan.caller, loan.threads, loan.arrived = pool.this_thread(f), threads, 0
                sharing.on_whole_team(f, team, f.address_of(self.take_part), loan)
                workers.vacate(f, in_use, self.dismiss)
                f.ret(loan.result)
            workers.vacate(f, in_use, self.dismiss)
        f.ret(f.call_address(routine, I64, work.address, argument))
