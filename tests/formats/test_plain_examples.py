import random

import numpy as np
import pytest

from feedline.formats.examples import parse, serialize
from feedline.formats.plain_examples import parse_plain


def plain_records(count):
    rng = random.Random(0)

    def value():
        size = rng.choice([1, 2, 31, 32, 127, 128, 300])
        integers = [rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in range(size)]
        return rng.choice([rng.randbytes(size - 1), integers, np.arange(size) / 4])

    return [
        serialize({"one": 1, **{name: value() for name in rng.sample("abé", rng.randrange(4))}}) for _ in range(count)
    ]


def exactly(samples):
    return [[(name, type(v), np.asarray(v).dtype, np.asarray(v).tobytes()) for name, v in s.items()] for s in samples]


@pytest.mark.parametrize("scalars", [None, (), ("one",)])
def test_it_gives_what_protobuf_does(scalars):
    records = plain_records(300)
    assert exactly(parse_plain(records, scalars)) == exactly(parse(record, scalars) for record in records)


@pytest.mark.parametrize("sample", [{"a": [b"x", b"y"]}, {"a": []}, {"a": np.zeros(0)}, {"a": bytes(1 << 14)}])
def test_other_forms_are_left_to_protobuf(sample):
    assert parse_plain([*plain_records(50), serialize(sample)], None) is None


def test_it_takes_no_altered_record_that_protobuf_reads_otherwise():
    good, others, taken = serialize({"s": b"ab", "i": [1, 300], "f": 0.5}), [serialize({"a": 1})] * 25, 0
    for at in range(len(good)):
        for byte in (0, 1, 10, 18, 26, 128, 255, good[at] + 1, good[at] - 1):
            records = [*others, good[:at] + bytes([byte % 256]) + good[at + 1 :], *others]
            if samples := parse_plain(records, None):
                taken += 1
                assert exactly(samples) == exactly(map(parse, records))
    assert taken > 50
