"""Compile all-MiniLM-L6-v2 with one line, and print its speed and accuracy before and after.

Needs `pip install ".[torch]" transformers`, and downloads the model from huggingface.co.
"""

import timeit

import torch
from transformers import AutoModel, AutoTokenizer

import lowgemm.torch

NAME = "sentence-transformers/all-MiniLM-L6-v2"
model = AutoModel.from_pretrained(NAME)
tokens = AutoTokenizer.from_pretrained(NAME)("Exact arithmetic can be fast.", return_tensors="pt")


@torch.inference_mode()
def embed():
    return model(**tokens).last_hidden_state.mean(1)


def milliseconds():
    return 1e3 * min(timeit.repeat(embed, number=1, repeat=50))


before, slow = embed(), milliseconds()
lowgemm.torch.compile(model)
after, fast = embed(), milliseconds()
print(f"float32 {slow:.2f} ms, lowgemm {fast:.2f} ms")
print(f"cosine between their embeddings: {torch.cosine_similarity(before, after).item():.4f}")
