"""The benchmark harness itself. Nothing here depends on speed or needs a peer."""

import io
import os
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import feedline as fl

sys.path.append(str(Path(__file__).parents[1]))  # the benchmarks are not installed with the package

from benchmarks import corpus as corpora
from benchmarks import memory, parity, report
from benchmarks.contest import Contender, Effort, Line, Row, WrongResult, grid
from benchmarks.isolation import RunFailed, isolated
from benchmarks.operators import elements, timing
from benchmarks.operators.cases import CASES
from benchmarks.race import race
from benchmarks.rows import all_rows, archives, dropin, operators, packing, photo_truth, resume, workers
from benchmarks.scale import restores
from benchmarks.throughput import Throughput, Truth

BRIEF = Effort(seconds=0.01, check_whole_epoch=True)
ROWS = {row.number: row for row in all_rows()}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    photos = Path(pytest.importorskip("sklearn.datasets").__file__).parent / "images"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.setattr(corpora, "original_photos", lambda: sorted(photos.glob("*.jpg")))
        corpora.make_corpus(folder / "corpus", seed=0, photos=72, texts=64)
        yield folder / "corpus"


def run_here(workload, items, truth):
    return workload.run(Contender("fake", lambda corpus: items), Path(), BRIEF, truth)


@dataclass
class Scripted:
    """A workload whose scores are given: the next of a contender's list, where None is a failure."""

    scores: dict[str, list[float | None]]
    order: list[str] = field(default_factory=list)

    def measure(self, contender, corpus, effort):
        self.order.append(contender.name)
        if (score := self.scores[contender.name].pop(0)) is None:
            raise RunFailed("WrongResult: wrong values", output="")
        return score

    def show(self, score):
        return f"{score:g}/s"


def scripted_race(ours, target=2, **peers):
    workload = Scripted({"ours": ours, **peers})
    lines = (Line(Contender("ours", list), target),)
    row = Row(1, "Job", workload, lines, tuple(Contender(name, list) for name in peers))
    return race(row, Path(), runs=3, seconds=1)


def test_only_the_best_peers_alternate_with_feedline():
    outcome = scripted_race([9, 30, 20], a=[10, 7, 8, 50], b=[9, 10, 10, 10], slow=[1])
    assert outcome.row.workload.order == ["a", "b", "slow", *["ours", "a", "b"] * 3]
    assert report.summary([outcome]).endswith("| 1 | Job | ours | 20/s | b | 10/s | 2.00x | 2x | met |")
    assert "| 1 | slow | 1/s |  |  |" in report.details([outcome])


@pytest.mark.parametrize(
    ("ours", "peer", "target", "ending"),
    [
        ([19.99] * 3, [10] * 3, 2, "| 1.99x | 2x | missed |"),
        ([30] * 3, [10] * 3, None, "| 3.00x |  |  |"),
        ([30, None], [10] * 3, 2, "|  | 2x | failed |"),
        ([30] * 3, [10, None], 2, "|  | 2x | unknown: a peer failed |"),
    ],
)
def test_verdicts(ours, peer, target, ending):
    assert report.summary([scripted_race(ours, target, peer=peer)]).endswith(ending)


def test_a_failed_peer_is_not_beaten_by_default():
    outcome = scripted_race([30] * 3, broken=[None], slow=[1] * 4)
    assert report.summary([outcome]).endswith("unknown: a peer failed |")


@pytest.mark.parametrize(
    ("rate", "text"), [(574.2, "574/s"), (2349, "2,350/s"), (230_400, "230k/s"), (999_900, "1M/s")]
)
def test_rates_have_three_digits(rate, text):
    assert Throughput(list).show(rate) == text


def test_grid_tries_every_combination():
    peers = grid("peer", dict, a=(1, 2), b=("x",))
    assert [str(peer) for peer in peers] == ["peer (a=1, b=x)", "peer (a=2, b=x)"]
    assert peers[1].build() == {"a": 2, "b": "x"}


def test_runs_are_isolated():
    assert isolated(os.getpid) != os.getpid()
    with pytest.raises(RunFailed, match="ValueError"):
        isolated(int, "x")
    with pytest.raises(RunFailed, match="exit status 3"):
        isolated(os._exit, 3)


def test_an_epoch_of_the_wrong_length_is_refused():
    assert run_here(Throughput(list), range(10), Truth(10, list)) > 0
    with pytest.raises(WrongResult, match="9 samples, not 10"):
        run_here(Throughput(list), range(9), Truth(10, list))
    with pytest.raises(WrongResult, match="0 samples, not 10"):
        run_here(Throughput(list), iter(range(10)), Truth(10, list))  # only its first epoch is right


@pytest.mark.parametrize(
    ("check", "values", "complaint"),
    [
        (operators.check_mapped, np.arange(640), "wrong values"),
        (operators.check_mapped, np.arange(2, 1282, 2, dtype=np.int32), "int32"),
        (operators.check_shuffled, np.arange(2, 1282, 2), "not shuffled"),
        (operators.check_shuffled, np.full(640, 2), "twice"),
        (operators.check_jittered, np.arange(640) + 0.5, "repeat"),
    ],
)
def test_wrong_numbers_are_refused(check, values, complaint):
    with pytest.raises(WrongResult, match=complaint):
        check(values.reshape(-1, 64))


def test_wrong_batches_from_workers_are_refused():
    samples = workers.SMALL()
    batch = workers.numpy_collate([samples[index] for index in range(samples.batch)])
    workers.check(workers.SMALL, [batch])
    for batches in ([batch, batch], [batch | {"x": batch["x"][::-1]}], [batch | {"label": batch["index"]}]):
        with pytest.raises(WrongResult):
            workers.check(workers.SMALL, batches)


def test_wrong_tar_samples_are_refused(corpus):
    check = archives.truth(corpus).check
    samples = [{"__key__": key, **fields} for key, fields in corpora.read_samples(corpus, corpora.TEXT_SHARDS)]
    check(samples)
    first = samples[0]
    for wrong in ([first, first], [first | {"py": first["txt"]}], [first | {"py": memoryview(first["py"])}]):
        with pytest.raises(WrongResult):
            check(wrong)


def pillow_batch(corpus, size, resample=Image.BILINEAR):
    images, labels = [], []
    for _, fields in list(corpora.read_samples(corpus, corpora.PHOTO_SHARDS))[:64]:
        photo = Image.open(io.BytesIO(fields["jpg"]))
        side = min(photo.size)
        left, top = (photo.width - side) // 2, (photo.height - side) // 2
        images.append(photo.crop((left, top, left + side, top + side)).resize((size, size), resample))
        labels.append(int(fields["cls"]))
    pixels = (np.array(images) / 255 - photo_truth.MEAN) / photo_truth.STD
    return {"jpg": pixels.transpose(0, 3, 1, 2).astype(np.float32), "cls": np.array(labels)}


@pytest.mark.parametrize(("truth", "size"), [(photo_truth.training_truth, 224), (photo_truth.thumbnail_truth, 64)])
def test_wrong_images_are_refused(corpus, truth, size):
    check, batch = truth(corpus).check, pillow_batch(corpus, size)
    check([batch])
    images = batch["jpg"]
    for wrong in (images * 0, images * 2, images[:, ::-1], images[::-1], images.astype(np.float16)):
        with pytest.raises(WrongResult):
            check([batch | {"jpg": wrong}])


def test_aliased_thumbnails_are_refused(corpus):
    with pytest.raises(WrongResult, match="levels from Pillow"):
        photo_truth.thumbnail_truth(corpus).check([pillow_batch(corpus, 64, Image.NEAREST)])


def test_resuming_at_the_wrong_batch_is_refused():
    contender = ROWS[17].lines[0].contender
    state, expected = resume.state_and_next_batch(contender, Path(), batches=3)
    assert resume.seconds_to_resume(contender, Path(), state, expected) > 0
    with pytest.raises(WrongResult):
        resume.seconds_to_resume(contender, Path(), state, expected[::-1])


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_feedline_passes_the_checks(corpus, number):
    row = ROWS[number]
    assert row.workload.measure(row.lines[0].contender, corpus, BRIEF) > 0


def test_the_drop_in_loader_passes_the_checks(corpus):
    pytest.importorskip("torchvision")
    row = ROWS[12]
    assert row.workload.measure(row.lines[0].contender, corpus, BRIEF) > 0


def test_batches_that_are_not_torchs_are_refused(corpus):
    pytest.importorskip("torchvision")
    loader = dropin.with_torch(ROWS[10].workload.job, corpus, num_workers=0)
    assert len(loader.dataset) == 60_000  # the stand-in, as this corpus has no Fashion-MNIST
    images, labels = batch = next(iter(loader))
    check = partial(dropin.check, [dropin.fingerprint(batch)])
    check([batch])
    for wrong in ([batch, batch], [tuple(batch)], [[images.nextafter(images + 1), labels]], [[images, labels.int()]]):
        with pytest.raises(WrongResult):
            check(wrong)


def test_parity_allows_five_percent():
    lines = parity.lines([("near", 1.04, 1), ("far", 1.06, 1)], "ms", 1e3, "slower")
    assert lines == [["near", "1,040 ms", "1,000 ms", "1.04", "met"], ["far", "1,060 ms", "1,000 ms", "1.06", "slower"]]


def test_wrong_packed_rows_are_refused():
    samples = packing.documents(64)
    row = next(iter(fl.source(samples).pack({"ids": packing.ROW_LENGTH})))
    packing.check_rows(samples, [row])
    for wrong in ([row, row], [row | {"ids": row["ids"][::-1]}], [row | {"ids_positions": row["ids_positions"] + 1}]):
        with pytest.raises(WrongResult):
            packing.check_rows(samples, wrong)


@pytest.mark.parametrize(
    ("check", "found", "complaint"),
    [
        (elements.in_order, [0, 2], "wrong element"),
        (elements.in_any_order, [1, 1], "twice"),
        (elements.in_any_order, [100], "wrong element"),
        (elements.shuffled, range(100), "not shuffled"),
        (elements.mixed, range(75, 100), "shares"),
        (elements.paired, [(0, 1)], "wrong pair"),
    ],
)
def test_wrong_elements_are_refused(check, found, complaint):
    with pytest.raises(WrongResult, match=complaint):
        check(list(range(100)), found)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name} {case.variant}".strip())
def test_operators_pass_their_checks(case, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("benchmarks.throughput.PARTIAL_CHECK_SECONDS", 0.02)
    assert timing.checked_rate(case, timing.INLINE, case.data(False), seconds=0.001) > 0


@pytest.mark.parametrize("index", range(len(restores.JOBS)), ids=[job.title for job in restores.JOBS])
def test_far_states_resume(index, monkeypatch):
    monkeypatch.setattr(restores, "NEAR", 8)
    assert restores.seconds_to_resume(index, *restores.state_and_next_batch(index, restores.FAR)) > 0


def test_memory_verdicts():
    flat = memory.Usage([50] + [100] * 39)
    is_flat = partial(memory.is_flat, flat)
    assert is_flat(flat)
    assert not is_flat(memory.Usage([200] * 40))
    assert not is_flat(memory.Usage(list(range(20, 100, 2))))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_sees_an_allocation():
    before = memory.tree_bytes()
    held = np.ones(100_000_000, np.uint8)
    assert memory.tree_bytes() - before > held.nbytes / 2
