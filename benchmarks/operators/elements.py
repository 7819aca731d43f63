"""What the operators are given, and checks on what they give back. Every element carries a number of its own."""

from itertools import chain, islice

import numpy as np

from benchmarks.contest import require
from benchmarks.rows import packing

ARRAY_LENGTH = 25_000  # of int32: 100 kB
FAILS_EVERY = 100


def values(large, count=None):
    """Ints, or arrays that begin with them. The arrays overlap, so that many take little memory."""
    count = count or (49_152 if large else 196_608)
    if not large:
        return list(range(count))
    numbers = np.arange(count + ARRAY_LENGTH, dtype=np.int32)
    return [numbers[start : start + ARRAY_LENGTH] for start in range(count)]


def few_values(large):
    """For operators that keep or copy every element."""
    return values(large, 1_536 if large else 49_152)


def batches(large):
    rows = np.array(few_values(large))
    return np.split(rows, len(rows) // (8 if large else 64))


def documents(large):
    return packing.documents(8_192, 4_000, 16_384) if large else packing.documents(49_152, 8, 64)


def row_length(samples):
    return 2 * max(map(length, samples))


def length(document):
    return len(document["ids"])


def number(element):
    if isinstance(element, dict):
        element = element["ids"]
    return element.item(0) if isinstance(element, np.ndarray) else int(element)


def run_number(element):
    return number(element) // 8


def thrice(element):
    return [element] * 3


def fails(element):
    return number(element) % FAILS_EVERY == 1


def fragile(element):
    if fails(element):
        raise ValueError("a bad sample")
    return element


def parts(elements, count):
    size = len(elements) // count
    return [elements[start : start + size] for start in range(0, len(elements), size)]


def three_to_one(elements):
    cut = len(elements) // 4 * 3
    return elements[:cut], elements[cut:]


def dealt(elements, count):
    """The parts that give `elements` when they take turns."""
    return [elements[first::count] for first in range(count)]


def mark(element):
    return number(element), np.shape(element["ids"] if isinstance(element, dict) else element)


def in_order(expected, found):
    for wanted, element in zip(expected, found, strict=False):
        require(mark(element) == mark(wanted), "a wrong element")


def in_any_order(expected, found):
    """Returns the numbers that were found."""
    marks = list(map(mark, found))
    require(len(set(marks)) == len(marks), "an element came twice")
    require(set(marks) <= set(map(mark, expected)), "a wrong element")
    return [found_number for found_number, _ in marks]


def shuffled(expected, found):
    require(np.mean(np.diff(in_any_order(expected, found)) == 1) < 0.1, "not shuffled")


def mixed(expected, found):
    early = np.array(in_any_order(expected, found)[:4096])
    leeway = max(0.04, 2 / len(early) ** 0.5)  # on a busy machine, few are checked
    require(abs(np.mean(early >= number(three_to_one(expected)[1][0])) - 0.25) < leeway, "the shares are wrong")


def paired(expected, found):
    for wanted, (left, right) in zip(expected, found, strict=False):
        require(mark(left) == mark(right) == mark(wanted), "a wrong pair")


def batched(size, expected, found):
    def rows():
        for batch in found:
            require(len(batch) == size, "a batch has the wrong size")
            yield from batch

    in_order(expected, rows())


def unpadded(found):
    for batch in found:
        require(not batch["ids"][~batch["ids_mask"]].any(), "tokens in the padding")
        yield from ({"ids": ids[mask]} for ids, mask in zip(batch["ids"], batch["ids_mask"], strict=True))


def padded(expected, found):
    in_order(expected, unpadded(found))


def bucketed(expected, found):
    first = list(islice(found, 64))
    require(np.median([batch["ids_mask"].mean() for batch in first]) > 0.8, "lengths are not alike")
    in_any_order(expected, unpadded(chain(first, found)))


def packed(expected, found):
    packing.check_rows(expected, found, row_length(expected))


def full_rows(samples):
    """The tokens of all samples, cut into rows."""
    tokens, size = np.concatenate([sample["ids"] for sample in samples]), row_length(samples)
    return np.split(tokens, range(size, len(tokens), size))


def concatenated(expected, found):
    for ids, row in zip(expected, found, strict=False):
        pieces = packing.unpacked(row, len(expected[0]))
        require(np.array_equal(np.concatenate(list(pieces)), ids), "wrong tokens")
