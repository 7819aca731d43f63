"""Cuts a dataset's records into shards, and finishes several of them at once."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from math import inf
from typing import Any, Literal

from feedline.arguments import byte_count, optional_count
from feedline.dataset import Dataset, require_dataset
from feedline.formats import JsonLines, Parquet, Tar, TFRecord, resolve
from feedline.formats.inference import format_named
from feedline.loader import Loader
from feedline.runtime import host
from feedline.storage.compression import split_compression
from feedline.storage.records import Records
from feedline.writing import encoding
from feedline.writing.drafts import HIDDEN_NAME, Draft, ParquetDraft, align_schemas

_WRITERS: dict[type, tuple[Callable[[int, Any], encoding.Record], Callable[[str], Draft]]] = {
    Tar: (encoding.tar_members, partial(Draft, ending=bytes(1024))),
    JsonLines: (encoding.json_line, Draft),
    TFRecord: (encoding.tf_record, Draft),
    Parquet: (encoding.table_row, ParquetDraft),
}
_NUMBER = re.compile(r"\{(:\d*d?)?\}")
_DEFAULT_SIZE = "256MB"
_MOST_FINISHING = 4


def write(
    dataset: Dataset[Any],
    pattern: str | os.PathLike[str],
    *,
    shard_size: int | str | None = None,
    shard_samples: int | None = None,
    workers: int | Literal["auto"] = "auto",
) -> list[str]:
    """Writes one epoch to tar, JSON Lines, Parquet or TFRecord shards, and returns their paths.

    A shard ends before the sample that would take it past `shard_size` bytes, counted before compression, or
    `shard_samples`. With neither, that is 256 MB. A name with no place for a number makes one file.

    >>> fl.write(fl.range(5).map(lambda n: {"n": n}), "out/part-{:03}.jsonl.gz", shard_samples=3)
    ['out/part-000.jsonl.gz', 'out/part-001.jsonl.gz']
    """
    folder, name = os.path.split(os.path.expanduser(pattern))
    kind: type = type(format_named(name))
    is_numbered = bool(_NUMBER.search(name))
    if "://" in os.fspath(pattern):
        raise ValueError("fl.write writes to local folders only. Upload the shards afterwards.")
    if kind not in _WRITERS or (kind is Parquet and split_compression(name)[1]):
        raise ValueError(
            f"Cannot write {name!r}. End the name in .parquet, or in .tar, .jsonl or .tfrecord and perhaps .gz."
        )
    if not is_numbered and (shard_size, shard_samples) != (None, None):
        raise ValueError(f"{name!r} has no place for a shard's number. Give a name such as 'shard-{{:05}}.tar'.")
    if require_dataset(dataset).stage.endless:
        raise ValueError("This dataset is endless. Say how much to write with take(n).")
    if is_numbered and (shard_size, shard_samples) == (None, None):
        shard_size = _DEFAULT_SIZE
    most = (
        inf if shard_size is None else byte_count("shard_size", shard_size),
        optional_count("shard_samples", shard_samples) or inf,
    )
    os.makedirs(folder or ".", exist_ok=True)
    _clear_the_way(folder, name)
    encode, start = _WRITERS[kind]

    def new_draft(number: int) -> Draft:
        return start(os.path.join(folder, _NUMBER.sub(lambda place: place[0].format(number), name)))

    with Loader(dataset.map_with_index(encode), workers) as records:
        paths = _fill(records, new_draft, *most)
    for path in align_schemas(paths) if kind is Parquet else ():
        _index(path)
    return paths


def _clear_the_way(folder: str, name: str) -> None:
    """Refuses old shards, which would later be read as part of this run, and removes a killed run's drafts."""
    taken = re.compile(r" *\d+".join(map(re.escape, _NUMBER.split(name)[::2])))
    names = sorted(os.listdir(folder or "."))
    for old in filter(taken.fullmatch, names):
        raise FileExistsError(f"{os.path.join(folder, old)} exists. Delete the old shards, or choose another name.")
    for draft in map(HIDDEN_NAME.fullmatch, names):
        if draft and taken.fullmatch(draft[1]):
            os.remove(os.path.join(folder, draft[0]))


def _fill(
    records: Iterable[Any], new_draft: Callable[[int], Draft], most_bytes: float, most_samples: float
) -> list[str]:
    drafts, threads = [draft := new_draft(0)], min(host.default_workers(), _MOST_FINISHING)
    finishing: deque[Future[None]] = deque()
    kinds: frozenset[tuple[str, str]] = frozenset()
    try:
        with ThreadPoolExecutor(threads, "feedline-writer") as pool:
            for record in records:
                if not record.kinds <= kinds:
                    encoding.check_kinds(kinds := kinds | record.kinds)
                if draft.count and (draft.count == most_samples or draft.size + record.size > most_bytes):
                    finishing.append(pool.submit(_finish, draft))
                    if len(finishing) > threads:
                        finishing.popleft().result()
                    drafts.append(draft := new_draft(len(drafts)))
                draft.add(record)
            for future in finishing:
                future.result()
            _finish(draft)
    finally:
        for draft in drafts:
            draft.close()
    return [draft.path for draft in drafts]


def _finish(draft: Draft) -> None:
    draft.finish()
    draft.close()
    _index(draft.path)  # while it is in the page cache


def _index(path: str) -> None:
    if not split_compression(path)[1]:
        Records(*resolve(path, None))
