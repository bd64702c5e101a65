"""Embeds sentences with a pretrained model, in eager and fused, and prints both times.

Needs transformers, which downloads the model on the first run.
"""

import argparse
import sys
import time

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer
from transformers import AutoModel, AutoTokenizer

import fusewright

SENTENCES = [
    "A compiler turns a program into machine code.",
    "The cat slept on the warm windowsill all afternoon.",
    "Fusing kernels saves trips to memory.",
    "A kitten naps in the sun.",
]


def embed(model, batch):
    """The mean of each sentence's tokens, at unit length."""
    tokens, mask = model(**batch).last_hidden_state, batch["attention_mask"].unsqueeze(-1)
    return F.normalize((tokens * mask).sum(1) / mask.sum(1))


def median_seconds(function, *args):
    timer = Timer("f(*a)", globals={"f": function, "a": args}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=1).median


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModel.from_pretrained(options.model).to(device)
    except OSError as error:
        sys.exit(f"cannot load {options.model}: {error}")
    batch = tokenizer(options.sentences, padding=True, truncation=True, return_tensors="pt")
    batch = batch.to(device)

    fused = fusewright.fuse(embed)
    start = time.perf_counter()
    vectors = fused(model, batch).cpu()
    first_call = time.perf_counter() - start

    similarities = (vectors @ vectors.T).fill_diagonal_(-1)
    for sentence, row in zip(options.sentences, similarities, strict=True):
        print(f"{sentence}\n  nearest ({row.max():.2f}): {options.sentences[row.argmax()]}")
    difference = (vectors - embed(model, batch).cpu()).abs().max()
    print(f"\nLargest difference from eager: {difference:.1e}")
    eager, ours = (median_seconds(each, model, batch) for each in (embed, fused))
    print(f"On {device}: eager {eager * 1e3:.2f} ms, fused {ours * 1e3:.2f} ms, ", end="")
    print(f"after a first call of {first_call:.1f} s")


if __name__ == "__main__":
    main()
