"""What lowgemm learns of the process that it is in, and how it shares LLVM with it."""

import ctypes
import sys
import sysconfig

import pytest
from support import posix_only, python

from lowgemm.cpu import host
from lowgemm.cpu.binding import cpython


def test_the_architecture_is_the_processs_own():
    code = """
        import platform
        platform.machine = lambda: "{}"
        print(lg.matmul(*np.ones((2, 70), np.int8)))
    """
    other = "ARM64" if sysconfig.get_platform().endswith(("amd64", "x86_64")) else "AMD64"
    assert python(code.format(other)) == "70"


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_windows_reports_both_caches():
    sizes = host._windows_caches()
    assert 16 << 10 <= sizes["l1"] < sizes["l2"]
    assert host.caches().l1 == sizes["l1"]


@pytest.mark.parametrize("folder", ["cpu,cpuacct", "cpuacct,cpu", "cpu"])
def test_a_version_1_quota_is_found_however_its_controllers_are_listed(tmp_path, folder):
    files = {
        "proc/self/cgroup": "5:cpuset:/job\n4:cpuacct,cpu:/job\n",
        f"sys/fs/cgroup/{folder}/job/cpu.cfs_quota_us": "250000\n",
        f"sys/fs/cgroup/{folder}/job/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.cpu_quota(tmp_path) == 2.5


@pytest.mark.parametrize(
    ("layout", "field", "named"),
    [
        ("Object", "type", "tuple.type"),
        ("NdArray", "data", "ndarray.data"),
        ("NdArray", "flags", "ndarray.flags"),
        ("Descr", "itemsize", "DType.itemsize"),
    ],
)
def test_a_moved_field_is_an_import_error(monkeypatch, layout, field, named):
    fields = list(getattr(cpython, layout)._fields_)
    fields.insert([name for name, _ in fields].index(field), ("added", ctypes.c_int64))
    monkeypatch.setattr(cpython, layout, type(layout, (ctypes.Structure,), {"_fields_": fields}))
    with pytest.raises(ImportError, match=f"NumPy .*{named} is not where"):
        cpython.check_layouts()


# Python delivers a signal as a function starts and as a call to C returns, which is when it calls a
# profiler too. This interrupts a compile at each place in llvmlite's binding and in our compiler
# in turn, and has another thread compile after each.
INTERRUPT_EVERYWHERE = """
    import dataclasses, itertools, os, sys, threading
    from lowgemm.cpu.codegen import Routine, Target, compiler

    @dataclasses.dataclass(frozen=True)
    class Empty(Routine):
        number: int = dataclasses.field(default_factory=itertools.count().__next__)
        def emit(self, f): ...

    def on_another_thread(work):
        results = []
        thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
        thread.start()
        thread.join(20)
        assert results, "it hangs"

    def interrupt(frame, event, _):
        global remaining
        module = frame.f_globals.get("__name__", "")
        ours = module in (compiler.__name__, compiler.uses_llvm.__module__, "lowgemm.model.forking")
        if event in ("call", "c_return") and (ours or module.startswith("llvmlite.binding")):
            remaining -= 1
            if remaining == 0:
                raise KeyboardInterrupt

    sys.unraisablehook = lambda _: None  # for those that land in a destructor
    compiler.address(Empty(Target()))
    for point in itertools.count(1):
        remaining, routine = point, Empty(Target())
        sys.setprofile(interrupt)
        try:
            compiler.address(routine)
        except BaseException:
            assert remaining == 0
        sys.setprofile(None)
        on_another_thread(lambda: compiler.address(Empty(Target())))
        assert compiler.address(routine)
        if remaining > 0:
            break
    on_another_thread(lambda: os.fork() or os._exit(not compiler.address(Empty(Target()))))
    assert os.wait()[1] == 0
    print(point)
"""


@posix_only
def test_an_interrupt_anywhere_in_a_compile_leaves_others_able_to_compile(tmp_path):
    assert int(python(INTERRUPT_EVERYWHERE, LOWGEMM_CACHE_DIR=tmp_path)) > 100


def test_a_progress_bar_starts_no_thread_and_leaves_multiprocessing_alone():
    code = """
        import multiprocessing, threading
        lg.matmul([1], [1], progress=True)
        print(threading.active_count(), multiprocessing.get_start_method(allow_none=True))
    """
    assert python(code) == "1 None"
