"""Two whole jobs, each beside the runtime that its users would pick.

    applications.py encode | transcribe [--threads N]

`encode` embeds 3,000 sentences of mixed lengths, and needs sentence-transformers[openvino].
`transcribe` makes 64 tokens from 30 s of sound with Whisper-tiny, and needs ctranslate2.
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pydoc_data.topics import topics

sys.modules["openvino_telemetry"] = None  # so that OpenVINO sends no usage statistics

MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
TOKENS = 64
START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
_worker = {}


def race(calls, rounds):
    times = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds + 1):  # the first call traces
        for name, call in calls.items():
            time.sleep(0.2)  # the last contender's workers are still spinning
            start = time.perf_counter()
            call()
            times[name] = min(times[name], time.perf_counter() - start)
    print(", ".join(f"{x} {t:.3f} s ({t / times['lowgemm']:.2f}x)" for x, t in times.items()))


def encode(threads):
    import torch
    from sentence_transformers import SentenceTransformer

    import lowgemm.torch

    words, rng = " ".join(topics.values()).split(), random.Random(0)
    starts = rng.sample(range(len(words) - 40), 3000)
    sentences = [" ".join(words[x : x + rng.randint(3, 40)]) for x in starts]
    settings = {"ov_config": {"INFERENCE_NUM_THREADS": threads}}
    models = {
        "lowgemm": lowgemm.torch.compile(SentenceTransformer(MINILM)),
        "OpenVINO": SentenceTransformer(MINILM, backend="openvino", model_kwargs=settings),
    }
    made = {}
    race({x: lambda x=x: made.update({x: models[x].encode(sentences)}) for x in models}, 1)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    print(f"least cosine {(made['lowgemm'] * made['OpenVINO']).sum(1).min():.4f}; {graphs} graphs")


def in_ctranslate2(path, threads, features, end):
    """In a process without torch: sharing its OpenMP runtime would slow both."""
    sys.modules["torch"] = sys.modules["transformers"] = None
    import ctranslate2

    if not _worker:
        _worker[0] = ctranslate2.models.Whisper(path, compute_type="int8", intra_threads=threads)
    # Its limit on the length counts the start, and is then halved.
    [result] = _worker[0].generate(
        ctranslate2.StorageView.from_array(features),
        [START],
        beam_size=1,
        max_length=2 * TOKENS,
        suppress_tokens=[-1, end],
    )
    assert len(result.sequences_ids[0]) == TOKENS


def transcribe(threads):
    import ctranslate2
    import numpy as np
    import torch
    import transformers

    import lowgemm.torch

    # Both make a fixed number of tokens, so what is said does not change the work.
    sound = np.random.default_rng(0).standard_normal(30 * 16000) / 10
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extractor(sound, sampling_rate=16000, return_tensors="np").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    lowgemm.torch.compile(model)
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "language": "en"}
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory())
        ctranslate2.converters.TransformersConverter(WHISPER).convert(path, None, "int8", True)
        pool = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
        request = in_ctranslate2, path, threads, features, model.config.eos_token_id
        calls = {
            "lowgemm": lambda: model.generate(torch.from_numpy(features), **settings),
            "CTranslate2": lambda: pool.submit(*request).result(),
        }
        race(calls, 8)


def main():
    import torch
    import transformers

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=("encode", "transcribe"))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (encode if args.job == "encode" else transcribe)(args.threads)


if __name__ == "__main__":
    main()
