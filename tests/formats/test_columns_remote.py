import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import servers
from helpers import plain

import feedline as fl

TABLE = pa.table({"id": range(50), "text": [str(n) for n in range(50)]})


def write_stream(path):
    with pa.ipc.new_stream(path, TABLE.schema) as writer:
        writer.write_table(TABLE, 7)


@pytest.mark.parametrize(
    ("name", "write", "format"),
    [
        ("a.parquet", lambda path: pq.write_table(TABLE, path, 7), fl.Parquet("text", [("id", "!=", 3)])),
        ("a.arrow", write_stream, None),
        ("a.feather", lambda path: pyarrow.feather.write_feather(TABLE, path, chunksize=7), None),
        ("a.npy", lambda path: np.save(path, np.arange(100).reshape(50, 2)), None),
        ("a.bin", lambda path: np.arange(100, dtype="u2").tofile(path), fl.Tokens(3, "u2", stride=2)),
    ],
)
def test_a_remote_file_gives_what_a_local_one_does(tmp_path, monkeypatch, name, write, format):
    write(path := tmp_path / name)
    servers.keep_to_loopback(monkeypatch)
    with servers.Web() as web:
        url = web.put(name, path.read_bytes())
        for make in fl.stream, fl.read, lambda *arguments: fl.read(*arguments).shuffle(seed=0).batch(8):
            assert plain(list(make(url, format))) == plain(list(make(path, format)))
