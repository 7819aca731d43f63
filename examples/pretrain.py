"""Pretrains a tiny language model on 2 ranks, then 1, then 4, with the same global batches as one unbroken run.

The corpora are Python's own source code and its reference manual. They are tokenised in worker processes,
mixed by tokens and packed. The ranks are simulated in one process by adding up their gradients.
Needs torch, tokenizers and transformers, and downloads the GPT-2 tokenizer once.
"""

import argparse
import json
import sys
import sysconfig
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

import feedline as fl

WORLD_SIZES = (2, 1, 4)
LANES = 8  # any world size that divides it can take over
GLOBAL_BATCH = 8
ROW_LENGTH = 64
TOKEN_SHARES = {"code": 0.7, "prose": 0.3}


def paragraphs(texts):
    return fl.source([paragraph for text in texts for paragraph in text.split("\n\n") if paragraph.strip()])


def packed_rows(tokenizer):
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    corpora = {
        "code": paragraphs(path.read_text(encoding="utf-8") for path in modules),
        "prose": paragraphs(topics.values()),
    }

    def tokenize(text):
        return {"ids": np.array(tokenizer.encode(text + "<|endoftext|>").ids)}

    def lane(part):
        sources = {name: part(texts).shuffle(seed=0).repeat().map(tokenize) for name, texts in corpora.items()}
        mixed = fl.mix(sources, TOKEN_SHARES, seed=0, by=lambda sample: len(sample["ids"]))
        return mixed.pack({"ids": ROW_LENGTH}, window=128, overflow="split")

    return fl.lanes(LANES, lane)


def rank_loader(rows, rank, world_size, state):
    batches = rows.shard(rank, world_size).batch(GLOBAL_BATCH // world_size)
    loader = fl.Loader(batches, workers=1, method="process", output="torch")
    if state:
        loader.load_state_dict(state)
    return loader


def tiny_model(tokenizer):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=tokenizer.get_vocab_size(), tie_word_embeddings=True, **shape))


def train_step(model, optimizer, batches):
    """One update from a batch of each rank. Returns the mean loss of a token."""
    # Position 0 is padding or a document's first token, and nothing before either can predict it.
    targets = sum(int(batch["ids_positions"].count_nonzero()) for batch in batches)
    total = 0.0
    for batch in batches:
        ids, positions = batch["ids"], batch["ids_positions"]
        labels = ids.masked_fill(positions == 0, -100)
        # With positions, no mask and no cache, transformers keeps attention inside each document.
        loss = model(ids, position_ids=positions, use_cache=False, labels=labels, num_items_in_batch=targets).loss
        loss.backward()
        total += loss.item()
    optimizer.step()
    optimizer.zero_grad()
    return total


def global_batch(batches):
    """Row `i` went to rank `i % world_size`."""
    return {field: torch.stack([batch[field] for batch in batches], dim=1).flatten(0, 1) for field in batches[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15, help="at each world size (default: 15)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    rows, model = packed_rows(tokenizer), tiny_model(tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    checkpoint, seen, losses = "null", [], []
    for world_size in WORLD_SIZES:
        with ExitStack() as stack:
            state = json.loads(checkpoint)
            loaders = [stack.enter_context(rank_loader(rows, rank, world_size, state)) for rank in range(world_size)]
            for batches in islice(zip(*loaders, strict=True), steps):
                losses.append(train_step(model, optimizer, batches))
                seen.append(global_batch(batches))
            checkpoint = json.dumps(fl.merge_states([loader.state_dict() for loader in loaders]))
        print(
            f"World size {world_size}: loss {losses[-steps]:.2f} to {losses[-1]:.2f}. "
            f"Stopped after step {len(losses)} with a state of {len(checkpoint):,} bytes."
        )

    for step, (ours, unbroken) in enumerate(zip(seen, rows.batch(GLOBAL_BATCH), strict=False), start=1):
        if not all(np.array_equal(ours[field].numpy(), unbroken[field]) for field in unbroken):
            sys.exit(f"The global batch of step {step} differs from the uninterrupted run's.")
    print(f"All {len(seen)} global batches equal those of an uninterrupted run.")
    if not np.mean(losses[-steps:]) < np.mean(losses[:steps]):
        sys.exit("The loss did not fall.")
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")


if __name__ == "__main__":
    main()
