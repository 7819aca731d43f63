"""Reads a text file both ways."""

import pytest

import feedline as fl
from feedline.formats import spans


def rows_of(path, content, format=None):
    """Its samples, which must be the same streamed, indexed, and picked out of order."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    streamed, dataset = list(fl.stream(path, format)), fl.read(path, format)
    # By repr, so that NaN equals NaN and 1 is not 1.0.
    assert repr(list(dataset)) == repr(streamed)
    if picks := [at for at in range(len(streamed)) if at % 3 != 1][::-1]:
        assert repr(list(dataset[picks * 2])) == repr([streamed[at] for at in picks * 2])
    return streamed


def assert_refused(path, content, message, format=None):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    for read in (fl.read, fl.stream):
        with pytest.raises(fl.StorageError, match=message) as caught:
            list(read(path, format))
        assert path.name in str(caught.value)


def use_blocks_of(size, monkeypatch):
    """Small blocks put their edge at every kind of place, and have most records measured first."""
    monkeypatch.setattr(spans, "BLOCK_BYTES", size)
    monkeypatch.setattr(spans, "_UNMEASURED_BYTES", 2 * size)
