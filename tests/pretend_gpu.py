"""Has CPU tensors pass for those of a GPU. Only torch is patched, so all of lowgemm's code runs."""

from types import SimpleNamespace

import torch

# By compute capability: the shared memory that one block may use. A100, L4, H100 and B200.
SHARED_BYTES = {80: 166912, 89: 101376, 90: 232448, 100: 232448}


def install(patch, generation=90):
    """`patch` is `setattr`, or pytest's. lowgemm asks about the card once in a process."""
    major, minor = divmod(generation, 10)
    properties = SimpleNamespace(
        name=f"a pretended sm_{generation}",
        major=major,
        minor=minor,
        multi_processor_count=132,
        shared_memory_per_block_optin=SHARED_BYTES[generation],
    )
    patch(torch.Tensor, "is_cuda", True)
    patch(torch.Tensor, "pin_memory", torch.Tensor.clone)
    patch(torch.cuda, "get_device_properties", lambda device=None: properties)
    patch(torch.cuda, "current_device", lambda: -1)  # which is what a CPU tensor says of itself
    patch(torch._C, "_cuda_getCurrentRawStream", lambda device: 0)
    patch(torch.cuda, "is_current_stream_capturing", lambda: False)
    patch(torch.cuda, "synchronize", lambda device=None: None)
