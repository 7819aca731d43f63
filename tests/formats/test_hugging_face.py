import json
import pickle
import subprocess
import sys
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from PIL import Image

import feedline as fl
from feedline.formats.hugging_face import as_source
from feedline.stages.values import same
from feedline.torch import DataLoader

ROWS = range(12)
COLUMNS = {
    "int8": (datasets.Value("int8"), list(ROWS)),
    "label": (datasets.ClassLabel(num_classes=12), list(ROWS)),
    "double": (datasets.Value("float64"), [n / 3 for n in ROWS]),
    "flag": (datasets.Value("bool"), [n % 2 == 0 for n in ROWS]),
    "gaps": (datasets.Value("int64"), [n if n % 5 else None for n in ROWS]),
    "text": (datasets.Value("string"), ["a" * n for n in ROWS]),
    "ids": (datasets.List(datasets.Value("int32")), [list(range(n % 4)) for n in ROWS]),
    "pair": (datasets.List(datasets.Value("float64"), length=2), [[n, n / 3] for n in ROWS]),
    "holes": (datasets.List(datasets.Value("int64")), [[n, n if n % 5 else None] for n in ROWS]),
    "nested": ({"a": datasets.Value("int16")}, [{"a": n} for n in ROWS]),
    "grid": (datasets.Array2D((2, 2), "uint8"), [np.full((2, 2), n, np.uint8) for n in ROWS]),
    "image": (datasets.Image(), [Image.new("RGB", (3, 2 + n % 2), (n, 0, 0)) for n in ROWS]),
}


def pad_to_longest(batch):
    width = max(map(len, batch["ids"]))
    return {"ids": [ids + [0] * (width - len(ids)) for ids in batch["ids"]]}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    features = datasets.Features({name: feature for name, (feature, _) in COLUMNS.items()})
    rows = datasets.Dataset.from_dict({name: values for name, (_, values) in COLUMNS.items()}, features)
    rows.save_to_disk(folder := tmp_path_factory.mktemp("table"), num_shards=3)
    return datasets.load_from_disk(folder)


VIEWS = {
    "whole": lambda rows: rows,
    "selected": lambda rows: rows.select([11, 3, 4, 4, 5, 0]),
    "shuffled and filtered": lambda rows: rows.shuffle(0).filter(lambda n: n % 3, input_columns="int8"),
    "numpy": lambda rows: rows.with_format("numpy"),
    "torch": lambda rows: rows.shuffle(1).with_format("torch"),
    "some columns": lambda rows: rows.with_format("torch", columns=["ids", "int8"]),
    "all columns": lambda rows: rows.with_format("numpy", columns=["ids"], output_all_columns=True),
    "options": lambda rows: rows.with_format("numpy", columns=["pair"], dtype=np.float16),
    "transform": lambda rows: rows.with_transform(pad_to_longest),
}


@pytest.mark.parametrize("view", VIEWS)
def test_rows_are_the_datasets_own(table, view):
    rows = VIEWS[view](table)
    for indices in [*range(len(rows))], [5, 1, 2, 2], [3]:
        got = as_source(rows).__getitems__(indices)  # the source would hide a failure by reading one by one
        assert len(got) == len(indices)
        for row, index in zip(fl.source(rows)[indices], indices, strict=True):
            assert list(row) == list(rows[index])
            assert [name for name, value in rows[index].items() if not same(row[name], value)] == []


def test_sound_is_left_to_its_feature():
    sounds = datasets.Dataset.from_dict({"sound": [{"bytes": b"RIFF", "path": "a.wav"}] * 2})
    sounds = sounds.cast_column("sound", datasets.Audio(decode=False))
    assert list(fl.source(sounds)) == list(sounds)


def test_workers_map_the_files(tmp_path):
    datasets.Dataset.from_dict({"ids": np.arange(400_000).reshape(-1, 100)}).save_to_disk(tmp_path)
    rows = datasets.load_from_disk(tmp_path).with_format("torch")
    (source := as_source(rows)).__getitems__([0, 1])
    assert len(pickle.dumps(source)) < 10_000
    with fl.Loader(fl.source(rows).shuffle(seed=0).batch(500), workers=1, method="process") as loader:
        ids = torch.cat([batch["ids"] for batch in loader])
    assert torch.equal(ids[ids[:, 0].argsort()], torch.arange(400_000).reshape(-1, 100))


def numbers():
    return datasets.Dataset.from_dict({"x": range(16)}).to_iterable_dataset(4)


def generated(shards):
    yield from ({"x": 4 * shard + n} for shard in shards for n in range(4))


async def plus_one(row):
    return {"x": row["x"] + 1}


def twice(batch):
    return {"x": batch["x"] + [x + 100 for x in batch["x"]]}


STREAMS = {
    "plain": numbers,
    "generated": lambda: datasets.IterableDataset.from_generator(generated, gen_kwargs={"shards": [0, 1, 2, 3]}),
    "mapped": lambda: numbers().map(twice, batched=True, batch_size=3).filter(lambda row: row["x"] % 3),
    "async": lambda: numbers().map(plus_one),
    "formatted": lambda: numbers().select_columns("x").with_format("numpy"),
    "stepped": lambda: split_dataset_by_node(numbers(), 1, 3),
    "cut": lambda: numbers().skip(2).take(7).repeat(2),
    "joined": lambda: datasets.concatenate_datasets([numbers(), numbers().take(3)]),
    "in turn": lambda: datasets.interleave_datasets([numbers(), numbers().skip(9)]),
    "at random": lambda: datasets.interleave_datasets([numbers(), numbers().skip(9)], [0.5, 0.5], seed=0),
    "shuffled": lambda: numbers().shuffle(seed=0, buffer_size=6),
}


def own_epoch(stream, epoch):
    stream.set_epoch(epoch)
    return list(stream)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_resumes_through_the_next_epoch(name, caplog):
    epochs = [own_epoch(STREAMS[name](), epoch) for epoch in range(3)]
    loader = fl.Loader(fl.iterate(STREAMS[name]()), workers=0)
    assert list(loader) == epochs[0]
    for done, _ in enumerate(loader, 1):
        if done % 3 != 1 and done < len(epochs[1]):
            continue
        resumed = fl.Loader(fl.iterate(STREAMS[name]()), workers=0)
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        if rest := epochs[1][done:]:
            assert list(resumed) == rest
        assert list(resumed) == epochs[2]
    assert ("replaying" in caplog.text) == (name == "shuffled")


def test_a_resume_maps_no_earlier_sample():
    mapped = []
    loader = fl.Loader(fl.iterate(numbers().map(lambda row: mapped.append(row["x"]) or row)), workers=0)
    list(islice(loader, 10))
    mapped.clear()
    loader.load_state_dict(loader.state_dict())
    assert [row["x"] for row in loader] == mapped == [*range(10, 16)]


def test_streams_from_one_dataset_keep_their_own_places():
    stream = numbers()
    fl.testing.assert_resumable(fl.zip([fl.iterate(stream.take(5)), fl.iterate(stream.skip(11))]))


def test_a_stream_that_is_split_by_node_has_a_state_for_each_rank():
    def loader(rank, world_size):
        return fl.Loader(fl.iterate(split_dataset_by_node(numbers(), rank, world_size)), workers=0)

    loaders = loader(0, 2), loader(1, 2)
    for each in loaders:
        next(iter(each))
    states = [each.state_dict() for each in loaders]
    assert [list(state["ranks"]) for state in states] == [["0/2"], ["1/2"]]  # so no checkpoint keeps only one
    (resumed := loader(1, 2)).load_state_dict(fl.merge_states(states))
    assert list(resumed) == list(loader(1, 2))[1:]
    for other, state in (loader(1, 2), states[0]), (loader(0, 1), fl.merge_states(states)):
        with pytest.raises(fl.StateError, match="belongs to"):
            other.load_state_dict(state)


def test_each_repeat_is_shuffled_anew():
    stream = fl.iterate(STREAMS["shuffled"]()).repeat().take(32)
    with fl.Loader(stream) as loader:
        loader.set_epoch(1)
        seen = [row["x"] for row in loader]
    assert sorted(seen[:16]) == sorted(seen[16:]) == [*range(16)] and seen[:16] != seen[16:]


def drop_in_epochs(loader, first, stop):
    for epoch in range(first, stop):
        loader.dataset.set_epoch(epoch)
        yield from (batch["x"].tolist() for batch in loader)


@pytest.mark.parametrize("name", ["generated", "shuffled"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["inline", "workers", "persistent"],
)
def test_the_drop_in_shards_and_resumes_a_stream(name, options, caplog):
    expected = list(drop_in_epochs(torch.utils.data.DataLoader(STREAMS[name](), 3, **options), 0, 3))
    assert sorted(x for batch in expected for x in batch) == sorted([*range(16)] * 3)
    loader = DataLoader(STREAMS[name](), 3, **options)
    steps = [(batch, loader.state_dict()) for batch in drop_in_epochs(loader, 0, 3)]
    assert [batch for batch, _ in steps] == expected
    for done in 2, 7:
        resumed = DataLoader(STREAMS[name](), 3, **options)
        resumed.load_state_dict(steps[done - 1][1])
        assert list(drop_in_epochs(resumed, resumed.epoch, 3)) == expected[done:]
    assert ("replaying" in caplog.text) == (name == "shuffled")


def test_a_stream_resumes_in_a_new_process():
    program = """
import json, sys, datasets, feedline as fl
rows = datasets.Dataset.from_dict({"x": range(16)}).to_iterable_dataset(4)
loader = fl.Loader(fl.iterate(rows).shuffle(seed=0, window=6))
loader.load_state_dict(json.load(sys.stdin))
print(json.dumps([*loader, *loader]))
"""
    with fl.Loader(fl.iterate(numbers()).shuffle(seed=0, window=6)) as loader:
        list(loader)
        list(islice(batches := iter(loader), 8))
        state, expected = json.dumps(loader.state_dict()), [*batches, *loader]
    child = subprocess.run([sys.executable, "-c", program], input=state, text=True, capture_output=True, check=True)
    assert json.loads(child.stdout) == expected
