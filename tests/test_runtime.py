"""Threads, forks, memory and the compile cache."""

import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import linux_only, posix_only, python, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.cpu import host
from lowgemm.cpu.binding import scratch
from lowgemm.cpu.codegen import cache
from lowgemm.model.call import Context

A, B = values(seeded("a"), np.int8, 200, 300), values(seeded("b"), np.int8, 300, 400)
PRODUCT = reference.matmul(A, B)
SMALL_PRODUCT = "x = np.full((3, 3), 2, np.int8); print(lg.matmul(x, x).sum())"


def os_threads():
    return len(os.listdir("/proc/self/task"))


def test_many_callers_while_others_release_and_resize():
    stop = threading.Event()

    def meddle():
        for turn in range(1, 10**6):
            lg.set_num_threads(turn % 5)
            lg.release()
            if stop.wait(0.002):
                return

    def call(m):
        return all((lg.matmul(A[:m], B) == PRODUCT[:m]).all() for _ in range(150))

    with ThreadPoolExecutor(7) as threads:
        meddling = threads.submit(meddle)
        try:
            assert all(threads.map(call, (1, 7, 60, 200, 200, 133)))
        finally:
            stop.set()
        meddling.result()


def test_a_long_call_releases_the_gil():
    lg.set_num_threads(1)
    x, ticks = np.ones((2500, 2500), np.int8), []
    lg.matmul(x, x)
    worker = threading.Thread(target=lg.matmul, args=(x, x))
    start = time.perf_counter()
    worker.start()
    while worker.is_alive():
        ticks.append(time.perf_counter())
    assert np.diff([start, *ticks, time.perf_counter()]).max() < 0.6 * (ticks[-1] - start)


@linux_only
def test_workers_start_on_demand_sleep_when_idle_and_end_on_release():
    lg.release()
    time.sleep(0.05)
    before = os_threads()
    lg.set_num_threads(4)
    lg.matmul(A[:4, :4], B[:4, :4])
    assert os_threads() == before
    assert_array_equal(lg.matmul(A, B, kernel="portable"), PRODUCT)  # AMX needs fewer threads
    assert os_threads() == before + 3

    time.sleep(0.3)
    spent = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - spent < 0.01

    lg.release()
    time.sleep(0.05)
    assert os_threads() == before
    assert all(arena is None for arena in scratch.arenas)
    assert_array_equal(lg.matmul(A, B), PRODUCT)


@posix_only
def test_forks_in_the_middle_of_calls_and_compiles(tmp_path):
    code = """
        import os, signal, threading, time
        x, stop = np.ones((300, 300), np.int8), False
        def keep_busy():
            while not stop:
                for dtype in "bBhiq":
                    lg.matmul(x, x, dtype=dtype, overflow="wrap")
        thread = threading.Thread(target=keep_busy)
        thread.start()
        for _ in range(12):
            if not os.fork():
                signal.alarm(60)
                right = (lg.matmul(x, x.T) == 300).all()
                lg.release()
                os._exit(0 if right else 1)
            print(os.wait()[1], end="")
        stop = True
        thread.join()
    """
    assert python(code, LOWGEMM_NUM_THREADS=3, LOWGEMM_CACHE_DIR=tmp_path) == "0" * 12


def test_exit_with_workers_and_a_caller_still_running():
    code = """
        import threading, time
        x = np.ones((600, 600), np.int8)
        lg.matmul(x, x)
        calls = (lg.matmul(x, x).size for _ in range(10**6))
        threading.Thread(target=sum, args=[calls], daemon=True).start()
        time.sleep(0.05)
        print("done")
    """
    assert python(code, LOWGEMM_NUM_THREADS=3) == "done"


def test_exit_while_a_daemon_thread_polls_in_a_long_call():
    code = """
        import sys, threading, time
        threading.stack_size(128 << 20)  # too large for the C library to keep once the thread dies
        x = np.broadcast_to(np.ones(30_000, np.int8), (6000, 30_000))
        lg.matmul(x[:300], x[:200].T)
        for _ in range(2):
            threading.Thread(target=lg.matmul, args=(x, x[1:].T), daemon=True).start()
            time.sleep(0.4)
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.5)
        sys.modules["slow"] = Slow()
        print("done")
    """
    assert python(code, LOWGEMM_NUM_THREADS=3) == "done"


IN_A_HANDLER = """
    import os, signal
    x = np.broadcast_to(np.ones(30_000, np.int8), (3000, 30_000))
    lg.matmul(x, x[1:].T)
    calls = []
    signal.signal(signal.SIGALRM, lambda *_: calls.append({}))
    signal.setitimer(signal.ITIMER_REAL, 0.02)
"""


@linux_only
def test_release_in_a_signal_handler_takes_effect_when_the_call_ends():
    code = """
    import time
    before = len(os.listdir("/proc/self/task"))
    right = (lg.matmul(x, x[1:].T) == 30_000).all()
    time.sleep(0.1)
    print(right, calls, before - len(os.listdir("/proc/self/task")))
    """
    script = IN_A_HANDLER.format("lg.release()") + code
    assert python(script, LOWGEMM_NUM_THREADS=3) == "True [None] 2"


@posix_only
def test_a_child_forked_by_a_signal_handler_gets_an_error_for_the_call_it_was_in():
    code = """
    try:
        right = (lg.matmul(x, x[1:].T) == 30_000).all()
    except RuntimeError as error:
        right = "forked" in str(error) and calls == [0] and lg.matmul(x[:300], x[:300].T).all()
    print(right, flush=True)
    if calls[0]:
        os.wait()
    """
    script = IN_A_HANDLER.format("os.fork()") + code
    assert python(script, LOWGEMM_NUM_THREADS=3).split() == ["True"] * 2


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.float32])
def test_scratch_is_bounded_at_any_size(dtype):
    lg.set_num_threads(1)
    small = np.zeros((2, 2), dtype)
    for a, b in [(small, small), (small.T, small.T), (small[:, ::-1], small[:, ::-1])]:
        problem = lg.plan(a, b, bias=1).problem
        for m, n, k in np.ndindex(3, 3, 3):
            sizes = dict(zip("mnk", (10 ** (3 * x) for x in (m, n, k)), strict=True))
            sized = lg.Problem(**vars(problem) | sizes)
            usable = (kernel for kernel in lg.kernels() if not kernel.refusal(sized))
            assert max(kernel.workspace(sized) for kernel in usable) < 8 << 20


def test_thread_count_settings():
    show = "print(lg.get_num_threads())"
    assert python(show, LOWGEMM_NUM_THREADS=3, OMP_NUM_THREADS=5) == "3"
    assert python(show, LOWGEMM_NUM_THREADS="", OMP_NUM_THREADS="5,2") == "5"
    lg.set_num_threads(7)
    assert lg.get_num_threads() == 7
    lg.set_num_threads(0)
    assert lg.get_num_threads() == host.default_threads()
    with pytest.raises(ValueError, match="n must not be negative, got -1"):
        lg.set_num_threads(-1)


@linux_only
def test_the_default_thread_count_follows_affinity():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(lg.get_num_threads())
    """
    assert python(code, LOWGEMM_NUM_THREADS="", OMP_NUM_THREADS="") == "1"


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1.5),
        (
            "2:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "30", "cpu,cpuacct/cpu.cfs_period_us": "10"},
            3,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, np.inf),
    ],
)
def test_container_quotas(tmp_path, groups, files, quota):
    for name, text in ({"../../../proc/self/cgroup": groups} | files).items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert host.cpu_quota(tmp_path) == quota


def test_importing_loads_neither_llvm_nor_torch():
    assert python("import sys; print({'llvmlite.binding', 'torch'} & set(sys.modules))") == "set()"


def test_the_cache_spares_compiling_and_damage_only_costs_a_compile(tmp_path):
    assert python(SMALL_PRODUCT, LOWGEMM_CACHE_DIR=tmp_path) == "108"
    no_compiler = "from lowgemm.cpu.codegen import compiler; del compiler.build_module; "
    assert python(no_compiler + SMALL_PRODUCT, LOWGEMM_CACHE_DIR=tmp_path) == "108"

    files = sorted(tmp_path.iterdir())
    contents = [file.read_bytes() for file in files]
    for number, (file, good) in enumerate(zip(files, contents, strict=True)):
        flipped = good[:200] + bytes([good[200] ^ 1]) + good[201:]
        file.write_bytes([b"", good[:-50], flipped, contents[number - 1]][number % 4])
    assert python(SMALL_PRODUCT, LOWGEMM_CACHE_DIR=tmp_path) == "108"
    assert python(no_compiler + SMALL_PRODUCT, LOWGEMM_CACHE_DIR=tmp_path) == "108"
    assert python(SMALL_PRODUCT, LOWGEMM_CACHE_DIR=files[0] / "not a directory") == "108"


@posix_only
def test_a_cache_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWGEMM_CACHE_DIR", str(tmp_path))
    cache.write("routine", b"code")
    assert cache.read("routine") == b"code"
    tmp_path.chmod(0o777)
    assert cache.read("routine") is None


def test_the_cache_is_bounded_and_evicts_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_FILES", 10)
    (tmp_path / "notes.txt").write_text("mine")
    for number in range(40):
        cache.write(str(number), b"code")
    assert len(list(tmp_path.iterdir())) <= 11
    assert (tmp_path / "notes.txt").exists()


def test_a_callers_thread_limit_holds_for_the_scan_too():
    code = """
        from lowgemm.cpu.runtime import pool

        a = np.ones((600, 600), np.int64)
        plan = lg.plan(a, a)
        limit = lg.Select(workspace_limit=plan.kernel.workspace(plan.problem))
        for product in (lg.plan(a, a, kernel=limit), lg.matmul):
            assert (product(a, a) == 600).all() and (product(a, a) == 600).all()
            print(pool._pool().workers)
    """
    assert python(code, LOWGEMM_NUM_THREADS=3).split() == ["0", "2"]


@pytest.mark.parametrize("others", ["never come", "come"])
def test_a_program_enters_a_team_once_and_waits_for_no_late_thread(others):
    entries = []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
    def parallel(routine, argument, _threads, _flags):
        take_part = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(routine)
        team = [threading.Thread(target=take_part, args=[argument]) for _ in range(4)]
        team = team if others == "come" else []
        for thread in team:
            thread.start()
        take_part(argument)
        for thread in team:
            thread.join()
        entries.append(routine)

    rng = seeded(0)
    layer = lg.Conv2d(rng.standard_normal((64, 3, 3, 64)))  # it measures, quantizes and multiplies
    x = rng.standard_normal((4, 60, 60, 64), np.float32)
    context = Context({}, max_threads=3, team=ctypes.cast(parallel, ctypes.c_void_p).value)
    expected = layer(x)
    for calls in (1, 2):
        assert_array_equal(layer.run(x, context), expected)
        assert len(entries) == calls
