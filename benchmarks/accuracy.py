"""The accuracy and size of quantized Hugging Face models, with no calibration data.

Needs torch, transformers, scikit-learn and pillow, and downloads six models. The
text is Python's own language reference, and the images are scikit-learn's two photographs.
"""

import copy
import re
import time
import warnings
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers as hf

import lowgemm.torch as lgt

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DECODERS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROSE = " ".join(" ".join(topics[name].split()) for name in ("objects", "execmodel", "exceptions"))
SENTENCES = [s for s in re.split(r"(?<=\.) ", PROSE) if 40 < len(s) < 160][:64]


def load(kind, name):
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def ours(model, bits=8):
    return lgt.quantize(copy.deepcopy(model), bits=bits)


def compare(name, model, output, describe):
    expected = output(model)
    for bits in (8, 7, 4):
        start, quantized = time.perf_counter(), ours(model, bits)
        seconds = time.perf_counter() - start
        rows = [x for x in lgt.report(quantized) if x.bits == bits] or lgt.report(quantized)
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


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    with torch.no_grad():
        accuracy()
