"""Search int8 MiniLM embeddings, and print the recall against float32.

Needs `pip install ".[torch]" transformers`, and downloads the model from huggingface.co. The corpus
is the sentences of Python's own language reference.
"""

import re
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import lowgemm as lg

NAME, K = "sentence-transformers/all-MiniLM-L6-v2", 10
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
question = "What happens when nothing catches an error?"
corpus, queries = embed(sentences), embed([question, *sentences[::20]])

# A cosine ignores each vector's length, so each may have its own scale.
corpus8, queries8 = (lg.quantize(x, axis=0).values for x in (corpus, queries))
scores, found = lg.topk(queries8, corpus8, K, metric="cosine")

exact = np.argsort(-queries @ corpus.T, 1)[:, :K]
recall = np.mean([np.isin(ours, theirs).mean() for ours, theirs in zip(found, exact, strict=True)])
print(
    f"{len(queries)} queries in {len(corpus)} sentences: recall@{K} is {recall:.3f}\n\n{question}"
)
for score, index in zip(scores[0, :3], found[0, :3], strict=True):
    print(f"  {score:.2f}  {sentences[index]}")
