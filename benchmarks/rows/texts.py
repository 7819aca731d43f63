"""JSON Lines, a JSON array, text lines and CSV, each beside the standard library's reader."""

import csv
import json
import os
import tempfile
from functools import partial

from benchmarks.contest import Epochs, Row, grid, inline_line, loader_line, require
from benchmarks.throughput import Throughput, Truth

READ_BUFFER = 128 * 1024
HF_BATCH = 1000


def documents(corpus):
    with open(corpus / "docs.jsonl", encoding="utf-8", buffering=READ_BUFFER) as file:
        yield from map(json.loads, file)


def write_array(corpus, file):
    json.dump(list(documents(corpus)), file)


def write_lines(corpus, file):
    """A document a line, as text for language models is kept."""
    file.writelines(f"{document['id']} {' '.join(document['text'].split())}\n" for document in documents(corpus))


def write_table(corpus, file):
    """A few short columns, some quoted."""
    writer = csv.writer(file)
    writer.writerow(["id", "length", "lines", "text"])
    for document in documents(corpus):
        text = document["text"]
        writer.writerow([document["id"], len(text), text.count("\n"), text[:200]])


WRITERS = {"docs.json": write_array, "docs.txt": write_lines, "docs.csv": write_table}


def made(name, corpus):
    if not (path := corpus / name).exists():
        with open(partial_path := corpus / f"{name}.partial", "w", encoding="utf-8", newline="") as file:
            WRITERS[name](corpus, file)
        partial_path.replace(path)
    return path


def streamed(name, corpus):
    import feedline as fl

    return fl.stream(made(name, corpus))


def indexed(name, corpus):
    import feedline as fl

    return fl.read(made(name, corpus))


def array_elements(corpus):
    with open(made("docs.json", corpus), encoding="utf-8") as file:
        return json.load(file)


def text_lines(corpus):
    with open(made("docs.txt", corpus), encoding="utf-8", buffering=READ_BUFFER) as file:
        for line in file:
            yield line.rstrip("\n")


def table_rows(corpus):
    with open(made("docs.csv", corpus), encoding="utf-8", newline="", buffering=READ_BUFFER) as file:
        yield from csv.DictReader(file)


def every_epoch(reader, corpus):
    return Epochs(partial(reader, corpus))


def with_datasets(corpus, streaming):
    """Each epoch starts from the JSON file, as the others' do. Its cached Arrow copy would be read without parsing."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    import datasets

    def epoch():
        with tempfile.TemporaryDirectory() as cache:
            files = str(corpus / "docs.jsonl")
            rows = datasets.load_dataset("json", data_files=files, split="train", streaming=streaming, cache_dir=cache)
            for columns in rows.iter(HF_BATCH):  # far faster than its own loop over rows
                yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))

    return Epochs(epoch)


def check(reader, corpus, samples):
    for number, (sample, expected) in enumerate(zip(samples, reader(corpus), strict=False)):
        require(sample == expected, f"sample {number} is wrong")


def truth(reader, corpus):
    return Truth(sum(1 for _ in reader(corpus)), partial(check, reader, corpus))


def workload(reader):
    return Throughput(partial(truth, reader), stride=1024)


def beside(title, name, peer, reader):
    lines = (loader_line(partial(streamed, name), 1, "streamed"), loader_line(partial(indexed, name), 1, "indexed"))
    lines += (inline_line(partial(streamed, name), "streamed"),)
    return Row("formats", title, workload(reader), lines, grid(peer, partial(every_epoch, reader)))


ROWS = (
    Row(
        16,
        "JSON Lines rows as dicts",
        workload(documents),
        lines=(
            loader_line(partial(streamed, "docs.jsonl"), 2, "streamed"),
            loader_line(partial(indexed, "docs.jsonl"), 2, "indexed"),
            inline_line(partial(streamed, "docs.jsonl"), "streamed"),
            inline_line(partial(indexed, "docs.jsonl"), "indexed"),
        ),
        peers=grid("a `json.loads` loop", partial(every_epoch, documents))
        + grid("HF datasets", with_datasets, streaming=(False, True)),
    ),
    beside("A JSON array's elements", "docs.json", "`json.load`", array_elements),
    beside("Text lines", "docs.txt", "a loop over `open`", text_lines),
    beside("CSV rows as dicts", "docs.csv", "`csv.DictReader`", table_rows),
)
