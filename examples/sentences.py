"""MiniLM embeddings of the sentences in Python's own language reference, for the search examples.

Needs `pip install ".[torch]" transformers`, and downloads the model from huggingface.co.
"""

import re
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)


@torch.no_grad()
def embed(texts):
    parts = []
    for start in range(0, len(texts), 64):
        batch = tokenizer(
            texts[start : start + 64], padding=True, truncation=True, return_tensors="pt"
        )
        sums = (model(**batch)[0] * batch["attention_mask"][..., None]).sum(1)
        parts.append(torch.nn.functional.normalize(sums).numpy())
    return np.concatenate(parts)


prose = " ".join(" ".join(topics.values()).split())
sentences = sorted(
    {s for s in re.split(r"(?<=\.) ", prose) if 40 < len(s) < 160}, key=lambda s: (len(s), s)
)


def recall(found, queries, corpus):
    """The share of each query's true nearest rows, by float32, that were found."""
    exact = np.argsort(-queries @ corpus.T, 1)[:, : found.shape[1]]
    return np.mean([np.isin(x, y).mean() for x, y in zip(found, exact, strict=True)])
