"""CTranslate2 in a process without torch: sharing one OpenMP runtime would slow both."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np

import lowgemm as lg
from lowgemm.bench.peers import module
from lowgemm.model.formats import Array

_WHISPER_START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def started(stack: contextlib.ExitStack, kind: str, path: str) -> Callable[..., Any]:
    """Returns a call that takes one of this module's functions, and that one's arguments."""
    pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
    model = kind, path, lg.get_num_threads()
    return lambda *request: pool.submit(_serve, model, *request).result()


def _serve(model: tuple[str, str, int], function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_loaded(*model), *arguments)


@functools.cache
def _loaded(kind: str, path: str, threads: int) -> Any:
    sys.modules.update(dict.fromkeys(("torch", "transformers")))  # type: ignore[arg-type]
    library = module("ctranslate2")
    make = library.models.Whisper if kind == "Whisper" else getattr(library, kind)
    return make(path, compute_type="int8", intra_threads=threads)


def encode(model: Any, ids: list[list[int]]) -> Array:
    """Only the mean over the tokens, which is all that is scored, so that little is sent back."""
    return np.asarray(np.asarray(model.forward_batch(ids).last_hidden_state).mean(1, keepdims=True))


def logits(model: Any, ids: list[list[int]]) -> Array:
    return np.array(model.forward_batch(ids))


def generate(model: Any, words: list[str], count: int) -> None:
    model.generate_batch(
        [words], max_length=count, min_length=count, include_prompt_in_result=False
    )


def transcribe(model: Any, features: Array, count: int, end: int) -> None:
    """Its limit on the length is halved."""
    given = module("ctranslate2").StorageView.from_array(features)
    options = {"beam_size": 1, "max_length": 2 * count, "suppress_tokens": [-1, end]}
    [result] = model.generate(given, [_WHISPER_START], **options)
    assert len(result.sequences_ids[0]) == count
