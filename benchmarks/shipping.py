"""The size, memory and accuracy of SmolLM2 as it is quantized, saved and loaded.

    shipping.py sizes | checkpoints | speed

Needs the extra [peers] and Linux. `checkpoints` also needs llama.cpp's `llama-quantize`.
The text is Python's own language reference.
"""

import argparse
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers as hf

import lowgemm.torch as lgt

NAME, MIB = "HuggingFaceTB/SmolLM2-135M-Instruct", 2**20
warnings.simplefilter("ignore")
hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()
torch.set_grad_enabled(False)


def load(name=NAME, **options):
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def passages():
    text = " ".join(" ".join(topics.values()).split())[:200_000]
    ids = hf.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    return ids[0, 5000 : 5000 + 8 * 512].view(8, 1, 512)


def status(name):
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) / 1024


def _memory(action, *arguments):
    hf.LlamaForCausalLM  # noqa: B018  (it imports the model's code)
    before, start = status("VmRSS"), time.perf_counter()
    model = action(*arguments)
    assert lgt.report(model)
    seconds = time.perf_counter() - start
    peak, kept = (status(x) - before for x in ("VmHWM", "VmRSS"))
    return f"{seconds:.1f} s, peak {peak:.0f} MiB, then {kept:.0f}"


def memory(*call):
    """Of a new process, beyond its imports."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_memory, *call).result()


def quantized(options):
    return lgt.quantize(load(), **options)


def while_loading(options):
    return load(quantization_config=lgt.Config(**options))


def sizes(folder):
    original, texts = load(), passages()
    for options in ({}, {"embeddings": True}, {"bits": 6}, {"bits": 5}, {"bits": 4}):
        (model := quantized(options)).save_pretrained(folder)
        total = 0
        for ids in texts:
            want, got = (x(ids).logits.log_softmax(-1) for x in (original, model))
            total += (want.exp() * (want - got)).sum(-1).mean() / len(texts)
        size = (folder / "model.safetensors").stat().st_size / MIB
        print(f"{options}: {size:.1f} MiB, KL {total:.4f}")
        print("  quantize:", memory(quantized, options))
        print("  Config:  ", memory(while_loading, options))
        print("  loading: ", memory(load, folder), flush=True)


def checkpoints(folder):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import other_tools

    texts = passages()

    def compare(kind, path, floats):
        for layer in floats.modules():
            layer.quantization_enabled = False  # compressed-tensors would round W8A8's inputs
        want, got = (
            (sum(model(x, labels=x).loss for x in texts) / len(texts)).exp()
            for model in (floats, lgt.from_checkpoint(path))
        )
        size = (path / "model.safetensors" if path.is_dir() else path).stat().st_size / MIB
        print(
            f"{kind:7} {size:.0f} MiB; perplexity {want:.2f} in float, {got / want - 1:+.2%}",
            end="; ",
        )
        print(memory(lgt.from_checkpoint, path), flush=True)

    other_tools.write_gguf(load(), source := folder / "float.gguf")
    for kind in ("Q8_0", "Q6_K", "Q4_K_M", "Q4_1", "Q4_0", "MXFP4"):
        path = folder / f"{kind}.gguf"
        if kind == "MXFP4":  # llama.cpp keeps it for experts
            other_tools.write_gguf(load(), path, kind)
        else:
            other_tools.llama_quantize(source, path, kind)
        compare(kind, path, load(folder, gguf_file=path.name))
    for preset, changes in (("W8A8", {}), ("W4A16", {"group_size": 64})):
        other_tools.write_compressed(load(), path := folder / preset, preset, **changes)
        compare(preset, path, other_tools.decompressed(path))


def speed(folder):
    lgt.quantize(torch.nn.Linear(99, 99))
    for bits in (8, 4):
        for threads in sorted({1, most := torch.get_num_threads()}):
            torch.set_num_threads(threads)
            model = load()
            count, start = model.num_parameters(), time.perf_counter()
            lgt.quantize(model, bits=bits)
            seconds = (time.perf_counter() - start) * 1e9 / count
            print(f"{bits} bits, {threads} thread(s): {seconds:.1f} s for a billion weights")
        torch.set_num_threads(most)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    jobs = {x.__name__: x for x in (sizes, checkpoints, speed)}
    parser.add_argument("what", choices=jobs)
    with tempfile.TemporaryDirectory() as folder:
        jobs[parser.parse_args().what](Path(folder))


if __name__ == "__main__":
    main()
