"""The models and their inputs: Python's own reference, and scikit-image's photographs."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import lowgemm.torch
from lowgemm.bench.models import ctranslate2_worker, runtimes
from lowgemm.bench.peers import module

_MINILM, _SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_CALIBRATION = 300  # samples, as NNCF's documentation asks
_SCORED = 16  # other samples, at the least
_PHOTOGRAPHS = (
    "chelsea",
    "astronaut",
    "coffee",
    "rocket",
    "immunohistochemistry",
    "hubble_deep_field",
)


class Entry(NamedTuple):
    call: Callable[[], object]
    error: float  # against float32


Entries = dict[str, Callable[[], Entry]]  # making one fails if its library is not installed


@functools.cache
def tokens(name: str) -> Tensor:
    text = " ".join(" ".join(topics.values()).split())
    return transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]  # type: ignore[no-any-return]


def _passage(name: str, length: int, number: int) -> Tensor:
    start = int(np.random.default_rng(number).integers(len(tokens(name)) - length))
    return tokens(name)[start : start + length]


def _crop(number: int) -> Tensor:
    rng, name = np.random.default_rng(number), _PHOTOGRAPHS[number % len(_PHOTOGRAPHS)]
    image = torch.from_numpy(getattr(module("skimage.data"), name)()).permute(2, 0, 1) / 255
    side = int(min(image.shape[1:]) * rng.uniform(0.5, 1))
    top, left = (int(rng.integers(size - side + 1)) for size in image.shape[1:])
    square = image[None, :, top : top + side, left : left + side]
    return (
        nn.functional.interpolate(square, 224, mode="bilinear", antialias=True)[0] - 0.45
    ) / 0.23


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, *mask: Tensor) -> Any:
        return self.model(x, **dict(zip(["attention_mask"], mask, strict=False)))[0]


def _ours(model: nn.Module, bits: int) -> Any:
    return lowgemm.torch.compile(copy.deepcopy(model), bits=bits)


def _encoder(stack: contextlib.ExitStack, name: str, rows: int, length: int = 0) -> Entries:
    """Of text, or with no length of images. The error is the mean of 1 - cosine."""
    model = transformers.AutoModel.from_pretrained(name).eval()

    def batches(first: int, samples: int) -> list[tuple[Tensor, ...]]:
        sample = functools.partial(_passage, name, length) if length else _crop
        all_rows = torch.stack([sample(first + i) for i in range(-(-samples // rows) * rows)])
        return [
            (x, torch.ones_like(x)) if length else (x,) for x in all_rows.contiguous().split(rows)
        ]

    def pooled(run: Callable[..., Any]) -> Tensor:
        outputs = torch.cat([torch.as_tensor(run(*x)).clone() for x in scored])
        return outputs.mean(1) if length else outputs.flatten(1)

    def entry(run: Callable[..., Any]) -> Entry:
        return Entry(
            lambda: run(*scored[0]), 1 - torch.cosine_similarity(pooled(run), want).mean().item()
        )

    def in_ctranslate2() -> Callable[..., Any]:
        ask = runtimes.ctranslate2(stack, "Encoder", name)
        return lambda ids, mask: ask(ctranslate2_worker.encode, ids.tolist())

    scored, plain = batches(0, _SCORED), _FirstOutput(model).eval()
    calibration, want = functools.partial(batches, 1000, _CALIBRATION), pooled(plain)
    network = runtimes.Network(f"{name}-{rows}x{length}", plain, scored[0], calibration)
    return {
        "lowgemm": lambda: entry(_FirstOutput(_ours(model, 8))),
        "lowgemm, 7 bits": lambda: entry(_FirstOutput(_ours(model, 7))),
        "torch": lambda: entry(plain),
        "OpenVINO": lambda: entry(runtimes.openvino(network, in_int8=False)),
        "OpenVINO int8": lambda: entry(runtimes.openvino(network, in_int8=True)),
        "onnxruntime int8": lambda: entry(runtimes.onnxruntime(network)),
    } | ({"CTranslate2 int8": lambda: entry(in_ctranslate2())} if length else {})


def _decoder(
    stack: contextlib.ExitStack, name: str, length: int, new: int, bits: int = 8
) -> Entries:
    """It makes `new` greedy tokens. The error is the KL divergence over 512 other tokens."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompt, scored = _passage(name, length, 0), _passage(name, 512, 1)
    want = model(scored[None]).logits[0].log_softmax(-1)

    def entry(call: Callable[[], object], logits: Any) -> Entry:
        got = torch.as_tensor(logits).view(want.shape).log_softmax(-1)
        return Entry(call, (want.exp() * (want - got)).sum(-1).mean().item())

    def in_torch(each: Any) -> Entry:
        options = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False}
        return entry(lambda: each.generate(prompt[None], **options), each(scored[None]).logits)

    def in_llama_cpp(kind: str) -> Entry:
        peer, ids = runtimes.LlamaCpp(stack, name, model, kind), prompt.tolist()
        return entry(lambda: peer.generate(ids, new), peer.logits(scored.tolist()))

    def in_ctranslate2() -> Entry:
        ask = runtimes.ctranslate2(stack, "Generator", name)
        words = transformers.AutoTokenizer.from_pretrained(name).convert_ids_to_tokens(
            prompt.tolist()
        )
        logits = ask(ctranslate2_worker.logits, [scored.tolist()])
        return entry(lambda: ask(ctranslate2_worker.generate, words, new), logits)

    entries: Entries = {
        "lowgemm": lambda: in_torch(_ours(model, bits)),
        "torch": lambda: in_torch(model),
    }
    if bits == 4:
        entries["lowgemm, 5 bits"] = lambda: in_torch(_ours(model, 5))
    else:
        entries["lowgemm, 7 bits"] = lambda: in_torch(_ours(model, 7))
        entries["CTranslate2 int8"] = in_ctranslate2
    kinds = ("Q4_0", "Q4_K_M") if bits == 4 else ("Q8_0",)
    return entries | {f"llama.cpp {x}": functools.partial(in_llama_cpp, x) for x in kinds}


CASES: dict[str, Callable[[contextlib.ExitStack], Entries]] = {
    "sentence": lambda stack: _encoder(stack, _MINILM, 1, 16),
    "passages": lambda stack: _encoder(stack, _MINILM, 32, 128),
    "bert": lambda stack: _encoder(stack, "google-bert/bert-base-uncased", 1, 128),
    "vit": lambda stack: _encoder(stack, "google/vit-base-patch16-224", 1),
    "resnet": lambda stack: _encoder(stack, "microsoft/resnet-50", 1),
    "prompt": lambda stack: _decoder(stack, _SMOL, 512, 1),
    "reply": lambda stack: _decoder(stack, _SMOL, 16, 64),
    "chat4": lambda stack: _decoder(stack, _SMOL, 256, 64, bits=4),
}
