"""Arrow IPC, in its file form (Feather) and its stream form (as Hugging Face datasets saves it)."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from feedline.extras import require
from feedline.formats.arrays import row_name, rows_in_a_block
from feedline.formats.arrow_columns import columns_of
from feedline.formats.row_groups import Opened, RowGroups, index_of, reading, source_of
from feedline.storage import Block, File, FileIndex
from feedline.storage.compression import decompressed, split_compression

_FILE_MAGIC = b"ARROW1\0\0"
_PLACES = 1 << 48  # A position has three digits: the open batch's first row, its rows so far, and its place.


@dataclass(frozen=True)
class Arrow(RowGroups):
    """Each row is a dict of `columns`, or of all."""

    extensions = (".arrow", ".arrows", ".feather", ".ipc")

    def for_files(self, files: Sequence[File]) -> Self:
        cached = [file for file in files if file.name.startswith("cache-")]
        if 0 < len(cached) < len(files):
            raise ValueError(
                f"{cached[0].path} is one of Hugging Face's cached results, and would repeat rows of the files "
                'beside it. Give a pattern such as "data-*.arrow".'
            )
        return super().for_files(files)

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        rows, start = divmod(offset, _PLACES)
        row, skipped = divmod(rows, _PLACES)
        with reading(file, lambda: _batch_name(row)), _contents(file) as source:
            for place, batch in self._batches(file, source, start):
                batch.validate(full=True)
                self.check_rows(file, batch, row)
                step = rows_in_a_block(batch.get_total_buffer_size() // len(batch))
                for first in range(skipped, len(batch), step):
                    samples = columns_of(batch.slice(first, step))
                    file.check_unchanged()
                    end = (row * _PLACES + first + 1) * _PLACES + place
                    yield Block(
                        samples, range(end, end + len(samples) * _PLACES, _PLACES), partial(row_name, row + first)
                    )
                row, skipped = row + len(batch), 0

    def index(self, file: File) -> FileIndex:
        groups, row = [], 0
        with reading(file, lambda: _batch_name(row)), _contents(file) as source:
            for place, batch in self._batches(file, source, 0):
                batch.validate(full=True)  # pyarrow trusts offsets, and damaged ones would end the process.
                groups.append((len(batch), place, batch.get_total_buffer_size()))
                row += len(batch)
        return index_of(groups)

    def decode(self, opened: Opened, place: int) -> tuple[Any, int]:
        pa, file = require("pyarrow", "parquet"), opened.file
        if not file.is_local:
            with file.open() as source:
                _, batch = next(self._batches(file, source, place))
            return pa.table(batch), batch.get_total_buffer_size()
        if (mapped := opened.contents) is None:
            with pa.memory_map(file.path) as source:
                mapped = opened.contents = source.read_buffer()
        _, batch = next(self._batches(file, pa.BufferReader(mapped), place))
        buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer is not None]
        size = sum(buffer.size for buffer in buffers if not 0 <= buffer.address - mapped.address < mapped.size)
        return pa.table(batch), size

    def _batches(self, file: File, source: Any, start: int) -> Iterator[tuple[int, Any]]:
        for place, batch in _all_batches(source, start, can_seek=not split_compression(file.name)[1]):
            if len(batch):
                yield place, batch.select(self.wanted(file, batch.schema.names))


def _batch_name(row: int) -> str:
    return f"the batch that begins with row {row}" if row else "its schema or its first batch"


@contextmanager
def _contents(file: File) -> Iterator[Any]:
    with ExitStack() as stack:
        if split_compression(file.name)[1]:
            yield stack.enter_context(decompressed(file.name, stack.enter_context(file.open(sequential=True))))
        else:
            yield stack.enter_context(source_of(file, sequential=True))


def _all_batches(source: Any, start: int, can_seek: bool) -> Iterator[tuple[int, Any]]:
    """The batches from the place `start` on, each with its place: a number, or in the stream form an offset."""
    ipc = require("pyarrow.ipc", "parquet")
    is_file = source.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    if is_file and can_seek:
        reader = ipc.open_file(source, options=ipc.IpcReadOptions(use_threads=False))
        yield from ((number, reader.get_batch(number)) for number in range(start, reader.num_record_batches))
        return
    if not is_file:  # The file form holds a stream between its magic and its footer.
        source.seek(0)
    reader = ipc.open_stream(source)
    # A batch may need any dictionary before it, so then none can be jumped over.
    if start and not any("dictionary<" in str(field.type) for field in reader.schema):
        source.seek(start)
    place = source.tell()
    for batch in reader:
        if place >= start:
            yield place, batch
        place = source.tell()
    if not is_file and source.read(1):
        raise ValueError(f"more follows the end of the stream at byte {source.tell() - 1}")
