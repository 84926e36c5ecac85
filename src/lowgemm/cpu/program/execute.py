"""The interpreter of programs. It takes under a microsecond to set up a job."""

from __future__ import annotations

from ctypes import sizeof
from dataclasses import dataclass

from lowgemm.cpu.abi import Launch, Stop
from lowgemm.cpu.codegen import POINTER, Address, Function, Ref, Routine, Target, Value
from lowgemm.cpu.program.frame import Frame, FrameRef, Instruction, Op
from lowgemm.cpu.runtime import pool, sharing, workers
from lowgemm.cpu.runtime.job import RunJob, worth
from lowgemm.model.formats import I64

FRAME_UNIT = 64  # a frame's size is a multiple of this


@dataclass(frozen=True)
class RunShared(workers.RunsTask):
    """One task of a `SHARE`. Its jobs run on this thread alone, in the thread's own frame."""

    def emit(self, f: Function, work: Address, task: Value, thread: Value, is_first: Value) -> None:
        frame = Ref(f, work, Frame)
        scratch = frame.job.scratch + frame.job.scratch_stride * thread
        own = Ref(f, scratch + frame.copy_offset, Frame)
        with f.when(is_first.ne(0)):
            with f.loop(0, frame.nbytes, FRAME_UNIT) as offset:
                f.store(own.address + offset, f.load(work + offset, I64, FRAME_UNIT // 8))
            own.threads, own.job.scratch, own.job.poll = 1, scratch, 0
        own.task = task
        stop = f.run_at(frame.execute, Execute, frame=own, start=frame.shared)
        with f.when(stop.ne(0)):
            f.atomic("or", frame.job.field("cancelled").address, stop)
        _poll(f, frame.job)


def _poll(f: Function, job: Ref) -> None:
    with f.when(job.poll.ne(0)):
        f.call_address(job.poll, I64, job.address, 0)


@dataclass(frozen=True)
class Execute(Routine):
    """Returns 0 if it reached a `STOP`, and else a `Stop`."""

    run_job: RunJob
    run_shared: RunShared
    share: sharing.Share

    returns = I64

    @classmethod
    def of(cls, target: Target) -> Execute:
        run_job = RunJob.of(target)
        return cls(target, run_job, RunShared(target), run_job.share)

    def imports(self) -> dict[str, int]:
        return pool.imports()

    def emit(self, f: Function, frame: FrameRef, start: Address) -> None:
        frame.itself, place = frame.address, f.variable(start)
        with f.repeat():
            now = Ref(f, place.get(), Instruction)
            place.set(place + sizeof(Instruction))
            to, x, y = (
                now.to.to(I64),
                *(f.load(frame.address + i.to(I64) * 8) for i in (now.x, now.y)),
            )
            for op in f.switch(now.op, list(map(int, Op))):
                if op <= Op.LOAD:
                    f.store(frame.address + to * 8, _arithmetic(f, Op(op), x, y))
                elif op == Op.CHECK:
                    with f.when(x.ne(y)):
                        f.ret(Stop.NOT_FOR_THESE)
                elif op == Op.STOP:
                    f.ret(0)
                else:
                    if op == Op.RUN:
                        self._run(f, frame, to)
                    else:  # one task runs in this frame, and its jobs get all the threads
                        for many in f.either(x > 1):
                            if many:
                                self._share(f, frame, place.get(), x)
                            else:
                                frame.task = f.constant(0)
                                f.run_at(frame.execute, Execute, frame=frame, start=place.get())
                        place.set(place + to * sizeof(Instruction))
                    _poll(f, frame.job)
                    with f.when(frame.job.cancelled.ne(0)):
                        f.ret(frame.job.cancelled)

    def _run(self, f: Function, frame: Ref, step: Value) -> None:
        job = frame.job
        job.threads = worth(job, Ref(f, job.launch, Launch)).min(frame.threads).max(1)
        f.run(self.run_job, job=job)
        with f.when(frame.after_step.ne(0)):
            f.call_address(frame.after_step, None, step)

    def _share(self, f: Function, frame: Ref, code: Value, tasks: Value) -> None:
        job = frame.job
        job.run_task, job.cancelled, frame.shared = f.address_of(self.run_shared), 0, code
        job.tasks, job.threads = tasks, tasks.min(frame.threads)
        sharing.run(f, job, self.share, lambda: None)


def _arithmetic(f: Function, op: Op, x: Value, y: Value) -> Value:
    if op == Op.LOAD:
        return f.load((x + y).to(POINTER))
    if op == Op.QUOTIENT:
        divisor = abs(y).max(1)
        is_negative = (x ^ y) < 0
        size = (abs(x) + is_negative.select(divisor - 1, 0)) // divisor
        return y.eq(0).select(0, is_negative.select(-size, size))
    results = {Op.ADD: x + y, Op.MULTIPLY: x * y, Op.MAX: x.max(y), Op.LESS: (x < y).to(I64)}
    return results[op]
