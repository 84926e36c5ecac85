"""Accuracy, size and end-to-end speed of quantized Hugging Face models, with no calibration data.

    models.py accuracy | speed [--threads N]

Needs torch, transformers, onnxruntime, scikit-learn and pillow, and downloads six models. The
text is Python's own language reference, and the images are scikit-learn's two photographs.
"""

import argparse
import copy
import re
import time
import warnings
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download

import lowgemm.torch as lgt
from lowgemm.dispatch.tuning import measure

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DECODERS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROSE = " ".join(" ".join(topics[name].split()) for name in ("objects", "execmodel", "exceptions"))
SENTENCES = [s for s in re.split(r"(?<=\.) ", PROSE) if 40 < len(s) < 160][:64]


def load(kind, name):
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def ours(model, bits=8):
    return lgt.quantize(copy.deepcopy(model), bits=bits)


def contenders(model):
    compiled = lgt.compile(copy.deepcopy(model))
    return {
        "lowgemm": compiled,
        "eager": ours(model),
        "quantize_dynamic": dynamic(model),
        "float32": model,
    }


def dynamic(model):
    """`quantize_dynamic` skips Conv1D layers, so they are made into Linear ones first."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "Conv1D":
                linear = torch.nn.Linear(*child.weight.shape)
                linear.weight.data, linear.bias = child.weight.T.contiguous(), child.bias
                setattr(parent, name, linear)
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})


def compare(name, model, output, describe):
    expected = output(model)
    for bits in (8, 7, 4):
        start, quantized = time.perf_counter(), ours(model, bits)
        seconds, rows = (
            time.perf_counter() - start,
            [x for x in lgt.report(quantized) if x.bits == bits] or lgt.report(quantized),
        )
        share = sum(x.nbytes for x in rows) / sum(4 * x.shape[0] * x.shape[1] for x in rows)
        result = describe(output(quantized), expected)
        print(f"{name:40}{bits} bits: {result}; {share:.1%} of float32; made in {seconds:.0f} s")


def least_cosine(actual, expected):
    return f"least cosine {torch.cosine_similarity(actual, expected, -1).min():.4f}"


def perplexity(actual, expected):
    return (
        f"perplexity {expected.exp():.2f} to {actual.exp():.2f}, {(actual - expected).expm1():+.2%}"
    )


def accuracy():
    batch = hf.AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    compare(
        MINILM, load(hf.AutoModel, MINILM), lambda m: (m(**batch)[0] * mask).sum(1), least_cosine
    )
    for name in DECODERS:
        ids = (
            hf.AutoTokenizer.from_pretrained(name)(PROSE, return_tensors="pt")
            .input_ids[0, :2048]
            .view(4, -1)
        )
        compare(
            name,
            load(hf.AutoModelForCausalLM, name),
            lambda m, x=ids: m(x, labels=x).loss,
            perplexity,
        )

    name = "google-t5/t5-small"
    prompts = [f"translate English to German: {sentence}" for sentence in SENTENCES[:32]]
    batch = hf.AutoTokenizer.from_pretrained(name)(prompts, padding=True, return_tensors="pt")
    model = load(hf.AutoModelForSeq2SeqLM, name)
    labels = model.generate(**batch, max_new_tokens=60)[:, 1:].clone()  # float32's own translations
    labels[labels == 0] = -100
    compare(name, model, lambda m: m(**batch, labels=labels).loss, perplexity)

    from sklearn.datasets import load_sample_images

    name, photos = "google/vit-base-patch16-224", np.stack(load_sample_images().images)
    crops = [photos[:, y : y + 224, x : x + 224] for y in (0, 100, 200) for x in (0, 140, 280, 410)]
    pixels = torch.from_numpy(np.concatenate(crops)).permute(0, 3, 1, 2) / 127.5 - 1

    def agreement(actual, expected):
        same = (actual.argmax(1) == expected.argmax(1)).sum()
        return (
            f"same class on {same} of {len(actual)} crops, logits' {least_cosine(actual, expected)}"
        )

    compare(
        name, load(hf.AutoModelForImageClassification, name), lambda m: m(pixels).logits, agreement
    )

    name = "microsoft/resnet-50"
    compare(name, load(hf.AutoModel, name), lambda m: m(pixels * 2.2)[0].flatten(1), least_cosine)


def race(title, calls, rounds):
    calls["lowgemm"]()  # it traces
    times = dict(zip(calls, measure(list(calls.values()), rounds), strict=True))
    cells = (f"{name} {1e3 * t:.2f} ms ({t / times['lowgemm']:.2f}x)" for name, t in times.items())
    print(f"{title:46}", ", ".join(cells), flush=True)


def speed(threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it starves the next
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    session, model = onnxruntime.InferenceSession(path, options), load(hf.AutoModel, MINILM)
    models = contenders(model)
    for count in (1, 32):
        batch = hf.AutoTokenizer.from_pretrained(MINILM)(
            SENTENCES[:count], padding=True, return_tensors="pt"
        )
        calls = {name: lambda m=m, x=batch: m(**x) for name, m in models.items()}
        feed = {name: x.numpy() for name, x in batch.items()}
        calls["onnxruntime int8"] = lambda feed=feed: session.run(None, feed)
        race(
            f"MiniLM, {count} x {batch.input_ids.shape[1]} tokens", calls, 100 if count == 1 else 20
        )

    for name in DECODERS:
        model = load(hf.AutoModelForCausalLM, name)
        ids = hf.AutoTokenizer.from_pretrained(name)(SENTENCES[0], return_tensors="pt").input_ids
        models = contenders(model)
        settings = {
            "min_new_tokens": 32,
            "max_new_tokens": 32,
            "do_sample": False,
            "pad_token_id": 0,
        }
        calls = {
            x: lambda m=m, ids=ids, s=settings: m.generate(ids, **s) for x, m in models.items()
        }
        race(f"{name}, 32 tokens", calls, 3)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=("accuracy", "speed"))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    with torch.no_grad():
        accuracy() if args.what == "accuracy" else speed(args.threads)


if __name__ == "__main__":
    main()
