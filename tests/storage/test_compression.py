import bz2
import gzip
import lzma
import random
from compression import zstd

import pytest
from formats.archives import indexed, members_of, numbered, streamed, tar_bytes, until_fault, write

from feedline.formats import Tar, resolve
from feedline.formats.tar import headers
from feedline.storage.records import scan

SAMPLES = [{**sample, "c": random.Random(i).randbytes(700)} for i, sample in enumerate(numbered(40))]
DATA = tar_bytes(members_of(SAMPLES))


CODECS = {
    "x.tar.gz": gzip.compress,
    "X.TGZ": gzip.compress,
    "x.tar.xz": lzma.compress,
    "x.tbz2": bz2.compress,
    "x.tar.zst": zstd.compress,
}


@pytest.mark.parametrize("name", CODECS)
def test_streams_and_resumes_across_compressed_members(tmp_path, monkeypatch, name):
    monkeypatch.setattr(headers, "WINDOW_BYTES", 20480)
    path = write(tmp_path / name, CODECS[name](DATA[:7001]) + CODECS[name](DATA[7001:]))
    assert streamed(tmp_path) == SAMPLES
    (file,), tar = resolve(path, Tar(fields=["b"]))
    ends = [end for block in scan(file, tar) for end in block.ends]
    assert streamed(path, offset=ends[24]) == SAMPLES[25:]
    assert streamed(path, offset=ends[-1]) == []
    with pytest.raises(ValueError, match=r"fl\.stream"):
        indexed(path)


@pytest.mark.parametrize("name", CODECS)
def test_case_36_cut_compressed_data_gives_the_same_samples_at_any_block_size(tmp_path, monkeypatch, name):
    data = CODECS[name](DATA)
    path = write(tmp_path / name, data[: len(data) * 3 // 4])
    samples, _ = until_fault(path)
    assert samples == SAMPLES[: len(samples)]
    assert len(samples) > 20 or name in ("x.tbz2", "x.tar.zst")  # These decode whole blocks only.
    for size in (1024, 9216):
        monkeypatch.setattr(headers, "WINDOW_BYTES", size)
        assert until_fault(path)[0] == samples


def test_case_36_a_bad_gzip_crc(tmp_path):
    data = bytearray(gzip.compress(DATA))
    data[-6] ^= 1
    assert "CRC" in until_fault(write(tmp_path / "x.tar.gz", data))[1]


def test_a_name_that_says_the_wrong_thing(tmp_path):
    assert "gzip" in until_fault(write(tmp_path / "x.tar.gz", DATA))[1]
    assert "not a plain tar" in until_fault(write(tmp_path / "x.tar", gzip.compress(DATA)))[1]
