"""`make hardware` and its benchmarks, as far as they can run on any machine."""

import importlib.util
import time
from pathlib import Path

import pytest
from support import linux_only, python

pytestmark = linux_only
SCRIPT = Path(__file__).parents[1] / "benchmarks" / "hardware.py"


def report(folder, *parts, **environment):
    code = f"""
        import runpy, sys
        sys.argv[1:] = {["--small", *parts]}
        assert runpy.run_path({str(SCRIPT)!r})["main"]() == 0
    """
    python(code, 280, OUT=folder, **environment)
    return (folder / "hardware.md").read_text()


def test_the_report_says_what_was_measured_and_what_was_not(tmp_path):
    text = report(tmp_path, "scaling", "amx-speed", LOWGEMM_ISA="portable", LOWGEMM_NUM_THREADS=3)
    assert "- amx-speed: NOT MEASURED: no usable AMX" in text
    assert "- scaling: done" in text
    assert "16 threads are NOT MEASURED" in text
    assert text.count("%") == 2 * 9  # nine jobs, on two threads and on three


def test_amx_is_measured_where_it_runs(tmp_path):
    if "amx" not in python("print(*lg.kernels())"):
        pytest.skip("needs AMX, or .ci/amx")
    assert "70 x 70 x 70         amx " in report(tmp_path, "amx-speed")


def test_a_part_that_hangs_or_fails_keeps_its_output_and_spares_the_rest():
    spec = importlib.util.spec_from_file_location("hardware", SCRIPT)
    spec.loader.exec_module(hardware := importlib.util.module_from_spec(spec))
    programs = {"hangs": "import time; time.sleep(99)", "fails": "exit(3)", "works": ""}
    chosen = {
        name: hardware.Part(["-uc", f"print('began'); {code}"], 1)
        for name, code in programs.items()
    }
    results = list(hardware.measure(chosen, time.monotonic() + 6))
    outcomes = [outcome.partition(" after")[0] for _, outcome, _ in results]
    assert outcomes == ["CUT SHORT", "FAILED with status 3", "done"]
    assert [printed for *_, printed in results] == ["began"] * 3
