"""Ranks sentences by meaning, with MiniLM's embeddings.

pip install transformers
neargpu run examples/search.py "borrowing a graphics card"
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The GPU in the next room is idle most of the day.",
    "Bake the bread for forty minutes.",
    "A laptop can train a network on a neighbour's hardware.",
    "The last train leaves at midnight.",
]

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).to(device)
query = " ".join(sys.argv[1:]) or "borrowing a graphics card"

with torch.inference_mode():
    batch = tokenizer([query, *SENTENCES], padding=True, return_tensors="pt").to(device)
    words = model(**batch).last_hidden_state * batch.attention_mask.unsqueeze(-1)
    embeddings = torch.nn.functional.normalize(words.sum(dim=1))
    scores = (embeddings[1:] @ embeddings[0]).tolist()

for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
    print(f"{score:7.4f}  {sentence}")
