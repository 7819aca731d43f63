import random
import subprocess
import sys
import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")

import vision_files  # noqa: E402
from PIL import Image  # noqa: E402
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate, random_split  # noqa: E402
from torch.utils.data._utils.collate import default_collate_fn_map  # noqa: E402
from torchvision import datasets, tv_tensors  # noqa: E402
from torchvision import transforms as v1  # noqa: E402
from torchvision.transforms import v2  # noqa: E402

from feedline.torch import fast, images  # noqa: E402
from feedline.torch.fast import shortcut  # noqa: E402

INDICES = [3, 0, -1, 3, 7, -20, *range(19, 1, -1)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    for name in ("MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST"):
        vision_files.write_mnist(root, name)
    vision_files.write_cifar10(root)
    vision_files.write_cifar100(root)
    vision_files.write_image_folder(root / "photos")
    return root


@pytest.fixture(autouse=True)
def any_cifar(monkeypatch):
    vision_files.skip_cifar_checksums(monkeypatch.setattr)


def dirty(shape, dtype):
    return np.full(shape, 77, dtype)


def describe(value):
    if not isinstance(value, torch.Tensor):
        return type(value), [describe(inner) for inner in value] if isinstance(value, list | tuple) else value
    bits = None if value.is_meta else value.detach().resolve_conj().flatten().view(torch.uint8).numpy().tobytes()
    return type(value), value.dtype, value.shape, value.device, value.requires_grad, value.is_contiguous(), bits


def outcome(function):
    """The result or the error, and what is left of the global generators."""
    torch.manual_seed(1)
    random.seed(2)
    np.random.seed(3)
    try:
        result = describe(function())
    except Exception as error:
        result = type(error), str(error)
    return result, torch.rand(1, device="cpu").item(), random.random(), np.random.rand()


def check(dataset, indices=INDICES, fetch=None, raises=None):
    """Asserts that the shortcut does what torch does. Returns whether the images or tensors were built in place."""
    lent = []
    fetch = fetch or shortcut(dataset, lambda shape, dtype: lent.append(dirty(shape, dtype)) or lent[-1])
    batches = []
    expected = outcome(lambda: default_collate([dataset[index] for index in indices]))
    assert expected[0][0] is (raises or list)
    assert outcome(lambda: batches.append(fetch(np.array(indices))) or batches[0]) == expected
    return bool(lent and batches) and batches[0][0].data_ptr() in [array.ctypes.data for array in lent]


def tensors(length=30, dtype=torch.float32, width=5):
    values = torch.rand(length, width, generator=torch.Generator().manual_seed(length)) * 100
    return TensorDataset(values.to(dtype), torch.arange(length))


def usual(*head):
    return v1.Compose([*head, v1.ToTensor(), v1.Normalize((0.286,), (0.353,))])


def old_to_tensor():
    with warnings.catch_warnings(action="ignore"):
        return v2.ToTensor()


def scaled():
    return [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def jitter(image):
    return image.rotate(random.random() * 20 + np.random.rand())


@pytest.mark.parametrize("name", ["float32", "float64", "float16", "bfloat16", "int8", "uint8", "bool", "complex64"])
def test_tensors_of_any_type(name):
    dataset = tensors(dtype=getattr(torch, name))
    assert check(dataset)
    assert check(dataset + dataset)
    assert check(dataset, [4])


def test_tensors_in_any_layout():
    base = torch.arange(30 * 24.0).reshape(30, 2, 3, 4)
    for tensor in base[:, :, 1], base.permute(0, 3, 1, 2), base[:1].expand(30, 2, 3, 4), base.repeat(1, 40, 1, 1):
        assert check(TensorDataset(tensor))
    check(TensorDataset(base[:, :0]))


def test_tensors_that_numpy_cannot_view():
    base = tensors().tensors[0]
    odd = [base.clone().requires_grad_(), base.to("meta"), (base * 1j).conj(), base.to(torch.float8_e5m2)]
    for tensor in [*odd, torch.nn.Parameter(base), tv_tensors.Mask(base)]:
        assert not check(TensorDataset(tensor))
    check(TensorDataset(base.to_sparse()), raises=RuntimeError)


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, np.int32, lambda values: list(np.array(values))])
def test_subsets(kind):
    inner = Subset(tensors(60), kind(list(range(-25, 25))))
    assert check(inner)
    assert check(inner, [2])
    assert check(Subset(inner, range(45, 5, -2)))
    assert check(random_split(inner, [30, 20], torch.Generator().manual_seed(0))[0])


def test_subsets_with_odd_indices():
    column = torch.arange(25)[:, None]
    for indices in column, list(column), list(column[:, 0]), [[n, n] for n in range(25)]:
        assert not check(Subset(tensors(), indices))


def test_concatenations():
    assert check(ConcatDataset([tensors(5), tensors(0), Subset(tensors(40), range(10, 30))]))
    assert check(Subset(ConcatDataset([tensors(5) + tensors(7), tensors(9)]), range(20, -1, -1)), INDICES * 4)
    assert not check(tensors(10) + tensors(12, torch.float64))
    assert not check(ConcatDataset([tensors(2)] * 20))
    check(tensors(10) + tensors(12, width=6), raises=RuntimeError)
    check(tensors(10) + tensors(12), [*INDICES, -23], raises=ValueError)


def test_an_index_out_of_range(root):
    for dataset in (
        *(tensors(), tensors(width=1000), tensors(width=0), Subset(tensors(), range(20)), tensors() + tensors()),
        *(datasets.MNIST(root, transform=usual()), datasets.CIFAR10(root, transform=usual())),
        datasets.MNIST(root, transform=usual(jitter)),
        datasets.ImageFolder(root / "photos", usual(v1.RandomCrop(9))),
    ):
        check(dataset, [*INDICES, len(dataset)], raises=IndexError)
    check(tensors(width=1000), [*INDICES, -31], raises=IndexError)


TAILS = {
    "alone": lambda mean, std: [v1.ToTensor()],
    "v1": lambda mean, std: [v1.ToTensor(), v1.Normalize(mean, std)],
    "scalars": lambda mean, std: [v1.ToTensor(), v1.Normalize(0.5, 2, inplace=True)],
    "arrays": lambda mean, std: [v1.ToTensor(), v1.Normalize(torch.tensor(mean), np.array(std))],
    "v2 old": lambda mean, std: [old_to_tensor(), v2.Normalize(mean, std)],
    "v2 scaled": lambda mean, std: scaled(),
    "v2 nested": lambda mean, std: [v2.Compose(scaled()), v2.Normalize(torch.tensor(mean), std)],
}


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("head", [[], [v1.RandomResizedCrop((11, 13)), jitter, v2.RandomHorizontalFlip()]])
def test_tails(root, head, tail):
    grey, colour = TAILS[tail]([0.1307], [0.3081]), TAILS[tail]([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert check(datasets.MNIST(root, transform=v1.Compose(head + grey)))
    assert check(datasets.CIFAR10(root, transform=v2.Compose(head + colour)))
    assert check(datasets.ImageFolder(root / "photos", v1.Compose([v1.Resize((20, 20)), *head, *colour])))


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST", "CIFAR10", "CIFAR100"])
def test_each_dataset_is_read_in_one_go(root, name, monkeypatch):
    monkeypatch.setattr(fast, "_transform_each", None)
    dataset = getattr(datasets, name)(root, transform=v1.ToTensor(), **({"split": "mnist"} if name == "EMNIST" else {}))
    assert check(dataset)
    assert check(Subset(dataset, range(10)) + dataset)


def test_targets(root):
    assert check(datasets.QMNIST(root, compat=False, transform=usual()))
    for change in lambda y: (y, torch.rand(2)), str, lambda y: random.random():
        assert check(datasets.MNIST(root, transform=usual(jitter), target_transform=change))
        assert check(datasets.CIFAR10(root, transform=usual(), target_transform=change))
    for dataset in datasets.MNIST(root, transform=usual()), datasets.CIFAR10(root, transform=usual()):
        numbers = np.arange(len(dataset))
        for targets in numbers.tolist(), list(numbers), np.int32(numbers), torch.tensor(numbers / 2), numbers > 4:
            dataset.targets = targets
            assert check(dataset)


def test_draws_keep_their_order_across_datasets(root):
    digits = datasets.MNIST(root, transform=usual(v1.RandomCrop(20), v1.Grayscale(3)))
    photos = datasets.ImageFolder(root / "photos", v2.Compose([v2.RandomCrop(20), jitter, *scaled()]))
    assert check(Subset(digits, range(9)) + photos)
    assert not check(photos + TensorDataset(torch.ones(9, 3, 20, 20), torch.arange(9)), [*range(20), -1])
    check(datasets.MNIST(root, transform=usual(jitter)) + tensors(), [0, 1] * 8 + [-1], raises=RuntimeError)


def test_heads_that_give_something_else(root):
    def sometimes(change):
        return lambda image: change(image) if random.random() < 0.5 else image

    for change in np.array, lambda image: image.convert("F"), lambda image: image.convert("1"):
        assert not check(datasets.MNIST(root, transform=usual(change)))
        assert not check(datasets.MNIST(root, transform=usual(sometimes(change))))
    check(datasets.ImageFolder(root / "photos", usual(jitter)), raises=RuntimeError)
    check(datasets.MNIST(root, transform=usual(v1.ToTensor())), raises=TypeError)
    three = [0.1, 0.2, 0.3]
    assert not check(datasets.MNIST(root, transform=v2.Compose([*scaled(), v2.Normalize(three, three)])))


def test_a_head_sees_the_image_that_torchvision_loads(root):
    seen = []

    def look(image):
        seen.append((type(image), image.mode, image.format, image.info, image.readonly))
        return image.resize((8, 8))

    assert check(datasets.ImageFolder(root / "photos", usual(look)))
    assert seen[: len(INDICES)] == seen[len(INDICES) :]
    grey = datasets.ImageFolder(
        root / "photos", usual(look), loader=lambda path: datasets.folder.pil_loader(path).convert("L")
    )
    assert check(grey)


def cropping(folder, module=v1):
    return datasets.ImageFolder(folder, usual(module.RandomResizedCrop(12), module.RandomHorizontalFlip()))


@pytest.mark.parametrize("module", [v1, v2])
def test_jpegs_are_decoded_only_down_to_the_crop(tmp_path, monkeypatch, module):
    pytest.importorskip("simplejpeg")
    rng = np.random.default_rng(0)
    (tmp_path / "a").mkdir()
    ordinary = [{"subsampling": n % 3, "quality": 30 + 3 * n} for n in range(20)]
    for number, options in enumerate(
        [*ordinary, {"progressive": True}, {"restart_marker_rows": 1}, {"keep_rgb": True}]
    ):
        picture = Image.fromarray(rng.integers(0, 256, (*rng.integers(1, 70, 2), 3), np.uint8))
        picture.save(tmp_path / f"a/{number:02}.jpg", **options)
    picture.convert("CMYK").save(tmp_path / "a/cmyk.jpg")
    dataset = cropping(tmp_path, module)
    assert check(dataset, list(range(len(dataset))) * 4)
    monkeypatch.setattr(images, "_load", None)
    assert check(dataset, range(len(ordinary)))


def test_damaged_jpegs_give_what_pillow_gives(root, tmp_path):
    rng = np.random.default_rng(0)
    whole = (root / "photos/class0/0.jpg").read_bytes()
    path = tmp_path / "a/0.jpg"
    path.parent.mkdir()
    path.touch()
    dataset = cropping(tmp_path)
    fetch = shortcut(dataset, dirty)
    for turn in range(150):
        at = rng.integers(whole.index(b"\xff\xda"), len(whole))
        middle = [rng.bytes(3), b"\xff" + rng.bytes(1), b""][turn % 3]
        path.write_bytes(whole[:at] + middle + (whole[at + 3 + turn :] if turn % 10 else b""))
        assert outcome(lambda: fetch(np.array([0]))) == outcome(lambda: default_collate([dataset[0]]))


@pytest.mark.parametrize("fault", ["absent", "different"])
def test_pillow_decodes_when_simplejpeg_cannot_be_used(root, monkeypatch, fault):
    monkeypatch.setattr(images, "_decoders_agree", {})
    monkeypatch.setattr(images, "_has_twin_decoder", lambda: fault != "absent")
    monkeypatch.setattr(images.jpeg, "decode_top", lambda data, frame, *_: np.zeros((*frame.size, 4), np.uint8))
    assert check(cropping(root / "photos"))


def test_changes_between_batches(root):
    dataset = datasets.CIFAR10(root, transform=usual())
    subset = Subset(dataset, list(range(30)))
    fetch = shortcut(subset, dirty)
    for owner, name, value in [
        (dataset.transform.transforms[1], "mean", [0.7]),
        (dataset.transform.transforms[1], "forward", torch.neg),
        (dataset, "transform", v1.ToTensor()),
        (dataset, "data", dataset.data[::-1, :5]),
        (dataset, "data", dataset.data[..., 0]),
        (dataset, "targets", dataset.targets[::-1]),
        (dataset, "target_transform", float),
        (dataset, "transform", v1.PILToTensor()),
        (subset, "indices", range(40, 0, -1)),
        (subset, "dataset", [(n, n) for n in range(50)]),
    ]:
        check(subset, fetch=fetch)
        setattr(owner, name, value)
    check(subset, fetch=fetch)


def test_subclasses_and_patches_are_declined(root, monkeypatch):
    def subclass(kind):
        return type(kind.__name__, (kind,), {"__module__": __name__})

    patched = tensors()
    patched.__getitems__ = list
    for dataset in (
        *([1, 2], patched, Subset(patched, [0]), subclass(TensorDataset)(torch.ones(3))),
        *(subclass(Subset)(tensors(), [0]), subclass(ConcatDataset)([tensors()]), ConcatDataset([tensors(), [1]])),
        subclass(datasets.MNIST)(root, transform=usual()),
    ):
        assert shortcut(dataset, dirty) is None
    hooked = usual()
    hooked.transforms[1].register_forward_hook(lambda module, inputs, output: -output)
    for transform in (
        *(None, hooked, subclass(v1.ToTensor)(), subclass(v1.Compose)([v1.ToTensor()]), v2.ToImage()),
        v1.Compose([v1.ToTensor(), v1.RandomErasing()]),
        v1.Compose([v1.ToTensor(), v1.Normalize([0.0], [0.0])]),
        v1.Compose([v1.ToTensor(), v1.Normalize(torch.ones(1, 28, 28), [1.0])]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32)]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float16, scale=True)]),
    ):
        assert shortcut(datasets.MNIST(root, transform=transform), dirty) is None
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda self, index: index)
    monkeypatch.setattr(v1.ToTensor, "__call__", lambda self, image: 0)
    assert shortcut(tensors(), dirty) is None
    assert shortcut(datasets.MNIST(root, transform=usual()), dirty) is None


def test_global_settings_are_obeyed(root, monkeypatch):
    old, new = datasets.MNIST(root, transform=usual()), datasets.MNIST(root, transform=v2.Compose(scaled()))
    fetch_old, fetch_new = shortcut(old, dirty), shortcut(new, dirty)
    with tv_tensors.set_return_type("TVTensor"):
        check(new, fetch=fetch_new)
    with torch.device("meta"):
        check(new, fetch=fetch_new)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: -output):
        check(old, fetch=fetch_old)
    torch.set_default_dtype(torch.float64)
    try:
        check(old, fetch=fetch_old)
    finally:
        torch.set_default_dtype(torch.float32)
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, collate_fn_map: sum(batch))
    check(old, fetch=fetch_old)
    assert shortcut(old, dirty) is None


def test_torchvision_is_not_imported():
    script = "import sys, feedline.torch.fast; assert 'torchvision' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
