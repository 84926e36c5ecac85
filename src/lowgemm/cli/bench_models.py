"""`lowgemm bench models`."""

from __future__ import annotations

import contextlib
import statistics
from typing import Any

from lowgemm.bench import chart, timing

_ACCURATE = 2  # a peer counts as accurate if its error is at most this many times ours


def _row(name: str) -> dict[str, Any]:
    from lowgemm.bench.models.cases import CASES

    entries = {}
    with contextlib.ExitStack() as stack:
        for runtime, make in CASES[name](stack).items():
            with contextlib.suppress(ImportError):
                entries[runtime] = entry = make()
                entry.call()
        times = timing.best_times({runtime: x.call for runtime, x in entries.items()}, 0.3)
    results = {
        x: {"seconds": times[x], "error": entries[x].error}
        for x in sorted(times, key=times.__getitem__)
    }
    peers, ours = [x for x in results if not x.startswith("lowgemm")], entries["lowgemm"]
    accurate = [x for x in peers if entries[x].error <= _ACCURATE * ours.error]
    rivals = {"fastest": peers[0], "accurate": accurate[0]}  # torch is always there, and accurate
    ratios = {x: times[peer] / times["lowgemm"] for x, peer in rivals.items()}
    return {"case": name, "runtimes": results} | ratios


def _summary(ratios: dict[str, Any]) -> str:
    return f"{ratios['fastest']:.2f}x the fastest peer, {ratios['accurate']:.2f}x the accurate"


def run(names: list[str], setting: str) -> tuple[dict[str, Any], str]:
    """Returns the figures and a chart."""
    import torch
    import transformers

    from lowgemm.bench.models.cases import CASES

    if unknown := set(names) - set(CASES):
        raise ValueError(f"there is no case {min(unknown)!r}; choose from {', '.join(CASES)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = []
    for name in names or CASES:
        with torch.no_grad():
            rows.append(row := _row(name))
        print(f"\n{name}: {_summary(row)}")
        for runtime, x in row["runtimes"].items():
            milliseconds, error = 1e3 * x["seconds"], abs(x["error"])
            print(f"  {runtime:20}{milliseconds:10.2f} ms   error {error:.4f}", flush=True)
    means = {x: statistics.geometric_mean(row[x] for row in rows) for x in ("fastest", "accurate")}
    print(f"\n{setting}: {_summary(means)}")
    picture = chart.speed_and_error(setting, {x["case"]: x["runtimes"] for x in rows})
    return means | {"cases": rows}, picture
