"""Has LLVM report AMX to every Python that has this folder on its path. See `emulator.c`."""

import llvmlite.binding as llvm

_features = llvm.get_host_cpu_features()
_features.update({"amx-tile": True, "amx-int8": True, "amx-bf16": True})
llvm.get_host_cpu_features = lambda: _features
