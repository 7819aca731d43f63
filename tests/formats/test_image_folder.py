import pytest
from PIL import Image

import feedline as fl


def made(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 3), (9, 8, 7)).save(root / name, "PNG")
    return root


def labels(paths, **options):
    return [(sample["label"], sample["class_name"]) for sample in fl.read(paths, fl.ImageFolder(**options))]


@pytest.mark.parametrize("read", [fl.read, fl.stream])
def test_samples_are_those_of_torchvision(tmp_path, read):
    datasets = pytest.importorskip("torchvision.datasets")
    made(
        tmp_path, "dog/2.JPEG", "dog/10.png", "dog/more/1.jpg", "cat [1]/images/a.b.jpg", "Zebra/1.webp", "dog-2/1.jpg"
    )
    (tmp_path / "dog/README.txt").touch()
    theirs = datasets.ImageFolder(tmp_path)
    assert [(sample["__key__"], sample["label"]) for sample in read(tmp_path, fl.ImageFolder())] == theirs.samples
    assert fl.ImageFolder.find_classes(tmp_path) == theirs.classes


def test_images_load_batch_and_resume(tmp_path):
    photos = fl.read(made(tmp_path, "a/1.png", "b/1.jpg", "b/2.png"), fl.ImageFolder())
    assert fl.decode(photos[0])["image"].shape == (3, 4, 3)
    batches = photos.map(fl.vision.LoadImage("image", size=2)).batch(3)
    assert batches[0]["image"].shape == (3, 3, 2, 2) and batches[0]["label"].tolist() == [0, 1, 1]
    fl.testing.assert_resumable(photos.shuffle(seed=0), epochs=1)


def test_classes_can_be_given(tmp_path):
    made(tmp_path, "train/cat/1.png", "train/dog/1.png", "val/dog/images/1.png", "val/dog/2.png", "extra/cat/1.png")
    classes = fl.ImageFolder.find_classes(tmp_path / "train")
    assert labels(tmp_path / "val", classes=classes) == [(1, "dog")] * 2
    assert labels(tmp_path / "{extra,val}", classes=["dog", "cat"]) == [(1, "cat"), (0, "dog"), (0, "dog")]
    assert labels(tmp_path / "extra") == [(0, "cat")]
    with pytest.raises(ValueError, match=r"dog.1\.png is in no folder"):
        labels(tmp_path / "train", classes=["cat"])


def test_other_labels_refuse_a_state(tmp_path):
    made(tmp_path, "a/1.png", "b/2.png")
    first, second = (fl.Loader(fl.read(tmp_path, fl.ImageFolder(list(names))), workers=0) for names in ("ab", "ba"))
    with pytest.raises(fl.StateError):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a/1.png", "b/1.png", "preview.png"], r"preview\.png lies beside"),
        (["train/a/1.png", "train/b/1.png", "val/a/1.png", "val/b/1.png"], r"\['train', 'val'\], or .*\['a', 'b'\]"),
    ],
)
def test_an_ambiguous_layout_is_an_error(tmp_path, names, cause):
    with pytest.raises(ValueError, match=cause):
        labels(made(tmp_path, *names))
