"""Search int8 MiniLM embeddings, and print the recall against float32. See `sentences.py`."""

from sentences import embed, recall, sentences

import lowgemm as lg

question = "What happens when nothing catches an error?"
corpus, queries = embed(sentences), embed([question, *sentences[::20]])

scores, found = lg.topk(queries, lg.quantize(corpus, axis=0), 10)

print(f"{len(queries)} queries in {len(corpus)} sentences: ", end="")
print(f"recall@10 is {recall(found, queries, corpus):.3f}\n\n{question}")
for score, index in zip(scores[0, :3], found[0, :3], strict=True):
    print(f"  {score:.2f}  {sentences[index]}")
