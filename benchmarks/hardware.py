"""Everything that only real hardware can show, in one report and under ten minutes.

It runs from a checkout with no network: lowgemm need not be installed. Each part is a process of
its own with a time limit, so that one that crashes or hangs costs only its own results.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
OFFLINE = ROOT / "build" / "offline"  # what `make offline` has fetched, if anything
SECONDS = 560  # for all parts; the rest of ten minutes is for starting up

# What a part may need. Each fails if the machine lacks it, and its last line says why.
PROBES = {
    "amx": "import lowgemm as lg; 'amx' in str(lg.kernels()[0]) or exit('no usable AMX')",
    "gpu": "import torch, triton; torch.cuda.is_available() or exit('torch sees no GPU')",
    "pytest": "import pytest, xdist",
}


class Part(NamedTuple):
    arguments: list[str]  # for Python
    seconds: int  # its share of the time; what it leaves goes to the parts after it
    needs: tuple[str, ...] = ()


def parts(small):
    size = ["--small"] * small
    # Triton compiles hundreds of variants for the tests, each on one core.
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "xdist.plugin", "-p", "no:cacheprovider"]
    pytest += ["-n", "auto", "--maxprocesses", "16"]
    return {
        "verify": Part(["-m", "lowgemm", "verify"], 80),
        "amx-tests": Part([*pytest, "tests/test_amx.py"], 30, ("amx", "pytest")),
        "amx-speed": Part(["benchmarks/amx.py", *size], 50, ("amx",)),
        "scaling": Part(["benchmarks/scaling.py", *size], 50),
        "gpu-tests": Part([*pytest, "tests/test_cuda.py"], 150, ("gpu", "pytest")),
        "gpu-speed": Part(["benchmarks/gpu.py"], 200, ("gpu",)),
    }


def run(arguments, seconds):
    """The exit status, or None if time ran out, and all that the process printed."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
                process.wait()
        log.seek(0)
        return status, log.read().strip()


def lacking(need):
    status, printed = run(["-c", PROBES[need]], 60)
    return None if status == 0 else (printed or f"the check for {need} died").splitlines()[-1]


def machine():
    names = ("numpy", "llvmlite", "torch", "triton")
    versions = [
        f"{x} {importlib.metadata.version(x)}" for x in names if importlib.util.find_spec(x)
    ]
    command = "lscpu | grep -E '^(Model name|CPU.s.|Thread|Socket|NUMA|L[123])'; nvidia-smi -L"
    hardware = subprocess.run(command, shell=True, capture_output=True, text=True).stdout
    return f"{hardware}Python {sys.version.split()[0]}, {', '.join(versions)}"


def measure(chosen, deadline):
    """Yields each part's name, its outcome and what it printed."""
    absent = {need: lacking(need) for need in {x for part in chosen.values() for x in part.needs}}
    runnable = []
    for name, part in chosen.items():
        if reasons := [absent[need] for need in part.needs if absent[need]]:
            yield name, f"NOT MEASURED: {'; '.join(reasons)}", ""
        else:
            runnable.append((name, part))
    for done, (name, part) in enumerate(runnable):
        start, shares = time.monotonic(), sum(rest.seconds for _, rest in runnable[done:])
        status, printed = run(part.arguments, (deadline - start) * part.seconds / shares)
        outcome = {0: "done", None: "CUT SHORT"}.get(status, f"FAILED with status {status}")
        yield name, f"{outcome} after {time.monotonic() - start:.0f} s", printed


def main():
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(parts(False))}")
    parser.add_argument("--small", action="store_true", help="tiny CPU shapes, to try this script")
    options = parser.parse_args()
    known = parts(options.small)
    if unknown := set(options.parts) - set(known):
        parser.error(f"there is no part {min(unknown)!r}")

    paths = [ROOT / "src", *filter(None, [os.environ.get("PYTHONPATH")]), OFFLINE]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(map(str, paths)),
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",  # the machine's own plugins may not suit our pytest
        LOWGEMM_CACHE_DIR=str(ROOT / ".kernel_cache"),
    )
    report = Path(os.environ.get("OUT") or ROOT / "build") / "hardware.md"
    report.parent.mkdir(parents=True, exist_ok=True)
    summary, sections, complete = (
        f"# lowgemm on this machine\n\n```\n{machine()}\n```\n\n",
        "",
        True,
    )
    for name, outcome, printed in measure({x: known[x] for x in options.parts or known}, deadline):
        print(f"{name}: {outcome}", flush=True)
        summary += f"- {name}: {outcome}\n"
        sections += f"\n## {name}\n\n```\n{printed}\n```\n" if printed else ""
        complete &= not outcome.startswith(("FAILED", "CUT SHORT"))
        report.write_text(summary + sections)  # each time, in case this process is killed
    print(f"The report is in {report}")
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
