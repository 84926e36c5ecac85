"""Two whole jobs, each beside the runtime that its users would pick.

    applications.py encode | transcribe [--threads N]

`encode` embeds 3,000 sentences of mixed lengths, and needs sentence-transformers[openvino].
`transcribe` makes 64 tokens from 30 s of sound with Whisper-tiny, and needs ctranslate2.
"""

import argparse
import contextlib
import random
import time
import warnings
from pydoc_data.topics import topics

import lowgemm as lg
from lowgemm.bench import peers
from lowgemm.bench.models import ctranslate2_worker, runtimes

MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
TOKENS = 64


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

    peers.module("openvino")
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


def transcribe(threads):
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
        ask = runtimes.ctranslate2(stack, "Whisper", WHISPER)
        request = ctranslate2_worker.transcribe, features, TOKENS, model.config.eos_token_id
        calls = {
            "lowgemm": lambda: model.generate(torch.from_numpy(features), **settings),
            "CTranslate2": lambda: ask(*request),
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
    lg.set_num_threads(args.threads)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (encode if args.job == "encode" else transcribe)(args.threads)


if __name__ == "__main__":
    main()
