"""TFRecord, ArrayRecord, zip, whole files, image folders and decoding, each beside its usual reader."""

import os
import zipfile
from functools import partial
from itertools import islice

from benchmarks.contest import CORES, Epochs, Row, grid, inline_line, loader_line, require
from benchmarks.corpus import PHOTOS, TEXT_SHARDS, read_samples
from benchmarks.throughput import Throughput, Truth

SAMPLES = 20_000
TOKENS = 128


def texts(corpus):
    return islice(read_samples(corpus, TEXT_SHARDS), SAMPLES)


def examples(corpus):
    for number, (_, fields) in enumerate(texts(corpus)):
        yield {"text": fields["txt"], "ids": [199 * byte for byte in fields["py"][:TOKENS]], "label": [number % 10]}


def records(corpus):
    return (fields["txt"] for _, fields in texts(corpus))


def members(corpus):
    return ({"__key__": key, **fields} for key, fields in texts(corpus))


def photos(corpus):
    for label, folder in enumerate(sorted((corpus / PHOTOS).iterdir())):
        for path in sorted(folder.iterdir()):
            yield path.read_bytes(), label


def write_tfrecord(corpus, path):
    from tfrecord import TFRecordWriter

    out = TFRecordWriter(str(path))
    for example in examples(corpus):
        out.write({name: (value, "byte" if name == "text" else "int") for name, value in example.items()})
    out.close()


def write_array_record(corpus, path):
    from array_record.python.array_record_module import ArrayRecordWriter

    out = ArrayRecordWriter(str(path), "group_size:1")
    for record in records(corpus):
        out.write(record)
    out.close()


def write_zip(corpus, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for key, fields in texts(corpus):
            for extension, content in fields.items():
                archive.writestr(f"{key}.{extension}", content)


WRITERS = {"tfrecord": write_tfrecord, "array_record": write_array_record, "zip": write_zip}


def made(extension, corpus):
    if not (path := corpus / f"texts.{extension}").exists():
        WRITERS[extension](corpus, draft := corpus / f"{path.name}.partial")
        draft.replace(path)
    return str(path)


def ours(method, extension, corpus):
    import feedline as fl

    return getattr(fl, method)(made(extension, corpus))


def our_photos(method, format, corpus):
    import feedline as fl

    return getattr(fl, method)(corpus / PHOTOS, getattr(fl, format)())


def with_tfrecord(corpus):
    from tfrecord import tfrecord_loader

    return Epochs(partial(tfrecord_loader, made("tfrecord", corpus), None))


def with_array_record(corpus, at_once):
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    source = ArrayRecordDataSource(made("array_record", corpus))

    def epoch():
        for first in range(0, len(source), at_once):
            yield from source.__getitems__(range(first, min(first + at_once, len(source))))

    return Epochs(epoch if at_once > 1 else lambda: map(source.__getitem__, range(len(source))))


def with_zipfile(corpus):
    archive = zipfile.ZipFile(made("zip", corpus))
    samples = {}
    for entry in archive.infolist():
        key, _, extension = entry.filename.partition(".")
        samples.setdefault(key, []).append((extension, entry))

    def epoch():
        for key, entries in samples.items():
            yield {"__key__": key, **{extension: archive.read(entry) for extension, entry in entries}}

    return Epochs(epoch)


def read_whole(path):
    with open(path, "rb", buffering=0) as file:
        return file.read()


def with_open(corpus):
    paths = sorted(map(os.fspath, (corpus / PHOTOS).glob("*/*")))
    return Epochs(lambda: ({"__key__": path, "jpg": read_whole(path)} for path in paths))


def with_torchvision(corpus, workers):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(corpus / PHOTOS, loader=read_whole)
    if not workers:
        return Epochs(lambda: map(dataset.__getitem__, range(len(dataset))))
    loader = DataLoader(dataset, 64, num_workers=workers, collate_fn=list, persistent_workers=True)
    return Epochs(lambda: (sample for batch in loader for sample in batch))


def encoded(corpus):
    import io

    import numpy as np

    for key, fields in islice(texts(corpus), 2000):
        np.save(array := io.BytesIO(), np.frombuffer(fields["py"][:TOKENS], np.uint8))
        text = fields["txt"].decode(errors="ignore").encode()
        yield {"__key__": key, "txt": text, "cls": b"7", "json": b'{"size": [3, 4]}', "npy": array.getvalue()}


def decoded(corpus):
    for sample, (_, fields) in zip(encoded(corpus), texts(corpus), strict=False):
        yield {"txt": sample["txt"].decode(), "cls": 7, "json": {"size": [3, 4]}, "npy": list(fields["py"][:TOKENS])}


def our_decoding(corpus):
    import feedline as fl

    return fl.source(list(encoded(corpus))).map(fl.decode)


def with_webdataset(corpus):
    from webdataset.autodecode import Decoder

    return Epochs(partial(map, Decoder([]), list(encoded(corpus))))


def same_fields(sample, expected):
    values = {name: sample[name] for name in expected}
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()} == expected


def same_record(sample, expected):
    return sample == expected


def same_photo(sample, expected):
    if isinstance(sample, dict):
        sample = (sample["image"], sample["label"]) if "image" in sample else (sample["jpg"], expected[1])
    return tuple(sample) == expected


def check(reader, same, corpus, samples):
    for number, (sample, expected) in enumerate(zip(samples, reader(corpus), strict=False)):
        require(same(sample, expected), f"sample {number} is wrong")


def truth(reader, same, corpus):
    return Truth(sum(1 for _ in reader(corpus)), partial(check, reader, same, corpus))


def row(title, reader, same, lines, peers):
    return Row("formats", title, Throughput(partial(truth, reader, same), stride=256), lines, peers)


def both_ways(dataset, name, streamed_target=1):
    indexed, streamed = partial(dataset, "read", name), partial(dataset, "stream", name)
    return loader_line(indexed, 1, "indexed"), loader_line(streamed, streamed_target, "streamed")


ROWS = (
    row("TFRecord examples", examples, same_fields, both_ways(ours, "tfrecord"), grid("`tfrecord`", with_tfrecord)),
    row(
        "ArrayRecord, 1 kB records",
        records,
        same_record,
        both_ways(ours, "array_record"),
        grid("`ArrayRecordDataSource`", with_array_record, at_once=(1, 1024)),
    ),
    row("Zip, three deflated members", members, same_record, both_ways(ours, "zip"), grid("`zipfile`", with_zipfile)),
    row("Whole files", photos, same_photo, both_ways(our_photos, "Files", None), grid("a loop over `open`", with_open)),
    row(
        "An image folder's bytes and labels",
        photos,
        same_photo,
        (loader_line(partial(our_photos, "read", "ImageFolder"), 1),),
        grid("torchvision", with_torchvision, workers=(0, CORES)),
    ),
    row(
        "Decoding text, a class, JSON and npy",
        decoded,
        same_fields,
        (loader_line(our_decoding, 1), inline_line(our_decoding)),
        grid("webdataset", with_webdataset),
    ),
)
