"""How much of the tokenizer's own speed is left after mixing by tokens and packing."""

import multiprocessing
import os
from collections import Counter
from functools import cache, partial
from itertools import chain, islice

import numpy as np

from benchmarks.contest import Contender, Epochs, Line, Row, grid, in_loader, require
from benchmarks.corpus import TEXT_SHARDS, read_samples
from benchmarks.isolation import isolated
from benchmarks.rows.packing import ROW_LENGTH, unpacked
from benchmarks.throughput import Throughput, Truth

WORKERS = 2
DOCUMENTS = {"py": 9_000, "txt": 3_000}  # of each corpus; its weight too


def corpora(corpus):
    """A token is a byte at least, so that every document fits in a row."""
    samples = [fields for _, fields in islice(read_samples(corpus, TEXT_SHARDS), max(DOCUMENTS.values()))]
    return {
        name: [fields[name][:ROW_LENGTH].decode(errors="ignore") or " " for fields in samples[:count]]
        for name, count in DOCUMENTS.items()
    }


def all_texts(corpus):
    return list(chain.from_iterable(corpora(corpus).values()))


@cache
def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained("openai-community/gpt2")


def use_threads(count):
    """For this process and those that it starts."""
    os.environ.update(TOKENIZERS_PARALLELISM=str(count > 1).lower(), RAYON_NUM_THREADS=str(count))


def encode(texts):
    return [encoding.ids for encoding in tokenizer().encode_batch_fast(texts)]


def tokenize(text):
    return {"ids": np.array(encode([text])[0], np.int32)}


def count_tokens(sample):
    return len(sample["ids"])


def ours(corpus):
    import feedline as fl

    use_threads(1)
    sources = {name: fl.source(texts).map(tokenize) for name, texts in corpora(corpus).items()}
    return fl.mix(sources, DOCUMENTS, stop="all", by=count_tokens).pack({"ids": ROW_LENGTH})


def text_batches(corpus, batch):
    texts = all_texts(corpus)
    return [texts[start : start + batch] for start in range(0, len(texts), batch)]


def with_threads(corpus, batch):
    use_threads(WORKERS)
    return Epochs(partial(map, encode, text_batches(corpus, batch)))


def with_processes(corpus, batch):
    use_threads(1)
    pool = multiprocessing.get_context("spawn").Pool(WORKERS)
    return Epochs(partial(pool.imap, encode, text_batches(corpus, batch)))


def tokens_in(item):
    """An item is a packed row, or the tokenizer's lists of ids."""
    return np.count_nonzero(item["ids_segment_ids"]) if isinstance(item, dict) else sum(map(len, item))


def as_bytes(ids):
    return np.asarray(ids, np.int32).tobytes()


def check(expected, items):
    waiting = Counter(expected)
    for item in items:
        for ids in map(as_bytes, unpacked(item, ROW_LENGTH) if isinstance(item, dict) else item):
            require(waiting[ids], "a document is damaged, or came twice")
            waiting[ids] -= 1


def expected_ids(corpus):
    return [as_bytes(encoding.ids) for encoding in tokenizer().encode_batch(all_texts(corpus))]


def truth(corpus):
    expected = isolated(expected_ids, corpus)
    return Truth(sum(map(len, expected)) // np.int32().itemsize, partial(check, expected))


ROWS = (
    Row(
        "tokenize",
        "Tokenise (GPT-2), mix by tokens and pack, in tokens",
        Throughput(truth, size=tokens_in),
        lines=(Line(Contender("`fl.Loader`", partial(in_loader, ours, workers=WORKERS), f"workers={WORKERS}"), 0.85),),
        peers=grid(f"The tokenizer alone on {WORKERS} threads", with_threads, batch=(128, 1024))
        + grid(f"The tokenizer alone in {WORKERS} processes", with_processes, batch=(128,)),
    ),
)
