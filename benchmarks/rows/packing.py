"""Best-fit packing of ready token arrays: how fast, and how much of the rows is padding."""

from functools import partial

import numpy as np

from benchmarks.contest import Row, grid, inline_line, loader_line, require
from benchmarks.isolation import isolated
from benchmarks.report import table
from benchmarks.throughput import Throughput, Truth

COUNT = 65_536
ROW_LENGTH = 2048
REFERENCE_BINS = 128
PADDING_TARGET = 0.5  # of Grain's with the reference number of bins


def documents(count=COUNT, median=300, longest=ROW_LENGTH):
    """Log-normal lengths. No token occurs twice, so the first one names its document."""
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1, count).astype(int).clip(1, longest)
    tokens = np.arange(1, lengths.sum() + 1, dtype=np.int32)
    return [{"ids": ids} for ids in np.split(tokens, lengths.cumsum()[:-1])]


def documents_in(row):
    segments = row["ids_segment_ids"]
    return segments.item(segments.argmax())  # several times as quick as max, and this is timed


def unpacked(row, length):
    """The documents of a row, whose shape, positions and padding must be right."""
    ids, segments, positions = row["ids"], row["ids_segment_ids"], row["ids_positions"]
    require(ids.shape == segments.shape == positions.shape == (length,), "a row has the wrong shape")
    require(not ids[segments == 0].any(), "tokens in the padding")
    for segment in range(1, documents_in(row) + 1):
        inside = segments == segment
        require(np.array_equal(positions[inside], np.arange(inside.sum())), "wrong positions")
        yield ids[inside]


def check_rows(samples, rows, length=ROW_LENGTH):
    waiting = {int(sample["ids"][0]): sample["ids"] for sample in samples}
    for row in rows:
        for ids in unpacked(row, length):
            require(np.array_equal(ids, waiting.pop(int(ids[0]), None)), "a document is damaged, or came twice")


def check(rows):
    check_rows(documents(), rows)


def truth(corpus):
    return Truth(COUNT, check)


def ours(corpus):
    import feedline as fl

    return fl.source(documents()).pack({"ids": ROW_LENGTH})


def with_grain(corpus, bins):
    import grain

    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    samples = grain.MapDataset.source(documents()).to_iter_dataset(options)
    return grain.experimental.BestFitPackIterDataset(samples, length_struct={"ids": ROW_LENGTH}, num_packing_bins=bins)


def padding(build, corpus):
    tokens = [np.count_nonzero(row["ids_segment_ids"]) for row in build(corpus)]
    return 1 - np.mean(tokens) / ROW_LENGTH


def padding_table(corpus):
    share = isolated(padding, ours, corpus)
    lines = []
    for bins in BINS:
        theirs = isolated(padding, partial(with_grain, bins=bins), corpus)
        verdict = [f"at most {PADDING_TARGET:g}x", "met" if share <= PADDING_TARGET * theirs else "missed"]
        figures = [f"{share:.2%}", f"Grain (bins={bins})", f"{theirs:.2%}", f"{share / theirs:.2f}x"]
        lines.append([*figures, *(verdict if bins == REFERENCE_BINS else ["", ""])])
    return table(["feedline's padding", "Peer", "Peer's padding", "Ratio", "Target", "Result"], lines)


BINS = (32, REFERENCE_BINS, 512)
ROWS = (
    Row(
        14,
        "Best-fit packing into rows of 2,048, in documents",
        Throughput(truth, size=documents_in, stride=64),
        lines=(loader_line(ours, 8), inline_line(ours)),
        peers=grid("Grain", with_grain, bins=BINS),
        appendix=padding_table,
    ),
)
