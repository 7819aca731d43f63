"""What every format must pass. A format's test module has `class TestSuite(FormatSuite)`, which sets its attributes."""

import gzip
import tracemalloc

import pytest
from helpers import plain

import feedline as fl


class FormatSuite:
    suffix = ""
    format = None  # None infers it from the suffix
    can_be_compressed = True
    can_be_indexed = True
    shows_truncation = True  # a text file that is cut short is just a shorter text

    def write(self, path, count, size=8):
        """Writes `count` records of about `size` bytes each, and returns the samples that they should give."""
        raise NotImplementedError

    def readers(self):
        return [fl.read, fl.stream] if self.can_be_indexed else [fl.stream]

    def shards(self, folder, counts):
        paths = [folder / f"shard [{number}]{self.suffix}" for number in range(len(counts))]
        return paths, plain(
            [sample for path, count in zip(paths, counts, strict=True) for sample in self.write(path, count)]
        )

    def test_indexed_and_streamed_give_what_was_written(self, tmp_path):
        paths, samples = self.shards(tmp_path, [700, 0, 1, 30])
        assert plain(list(fl.stream(paths, self.format, parallel=1))) == samples
        if self.can_be_indexed:
            dataset, picks = fl.read(paths, self.format), [730, 3, 700, 3, 699]
            assert plain(list(dataset)) == samples
            assert plain(list(dataset[picks])) == [samples[at] for at in picks]

    def test_a_restore_at_every_step_goes_on_exactly(self, tmp_path):
        paths, _ = self.shards(tmp_path, [7, 0, 5])
        fl.testing.assert_resumable(fl.stream(paths, self.format, seed=1, parallel=2), ways=[{"method": "thread"}])
        if self.can_be_indexed:
            fl.testing.assert_resumable(fl.read(paths, self.format).shuffle(seed=1), epochs=1)

    def test_a_file_with_no_records_is_empty(self, tmp_path):
        paths, _ = self.shards(tmp_path, [0])
        assert all(list(read(paths, self.format)) == [] for read in self.readers())

    @pytest.mark.parametrize("missing", [3, 0.4])
    def test_a_truncated_file_is_an_error_that_names_it(self, tmp_path, missing):
        if not self.shows_truncation:
            pytest.skip("nothing in this format marks an end")
        self.write(path := tmp_path / f"cut{self.suffix}", 50)
        data = path.read_bytes().rstrip(b"\0\n") if self.suffix == ".tar" else path.read_bytes()
        path.write_bytes(data[: -(missing if missing >= 1 else int(missing * len(data)) | 1)])
        for read in self.readers():
            with pytest.raises(fl.StorageError, match=r"cut\b"):
                list(read(path, self.format))

    def test_compressed_it_streams_and_resumes(self, tmp_path):
        if not self.can_be_compressed:
            pytest.skip("this format compresses inside the file")
        (path,), samples = self.shards(tmp_path, [9])
        (packed := tmp_path / f"A{self.suffix}.gz".upper()).write_bytes(gzip.compress(path.read_bytes()))
        assert plain(list(fl.stream(packed, self.format))) == samples
        fl.testing.assert_resumable(fl.stream(packed, self.format), ways=[])
        with pytest.raises(ValueError, match=r"fl\.stream"):
            fl.read(packed, self.format)

    def test_memory_is_flat_at_ten_times_the_size(self, tmp_path):
        peaks = []
        for count in (1200, 1200, 12_000):  # the first imports the format's libraries
            self.write(path := tmp_path / f"{len(peaks)}{self.suffix}", count, size=4000)
            tracemalloc.start()
            try:
                assert sum(1 for _ in fl.stream(path, self.format)) == count
                peaks.append(tracemalloc.get_traced_memory()[1])
            finally:
                tracemalloc.stop()
            path.unlink()
        assert peaks[2] < 1.5 * peaks[1] + 8e6
