"""The everyday scripts, on generated files. Each runs for two epochs."""

import runpy
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")

import vision_files  # noqa: E402
from PIL import Image  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

EXAMPLES = Path(__file__).parents[1] / "examples"
WRITERS = {  # three batches an epoch
    "mnist": lambda root: vision_files.write_mnist(root, train=160),
    "cifar": lambda root: vision_files.write_cifar10(root, per_file=28),
    "gan": lambda root: vision_files.write_image_folder(root, per_class=46),
}


class Stopped(Exception):
    pass


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script; returns its checkpoint and the steps saved. It dies while saving step `crash_at`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # GPU kernels need not repeat bit for bit
    vision_files.skip_cifar_checksums(monkeypatch.setattr)
    real_save, threads = torch.save, torch.get_num_threads()

    def run(name, checkpoint, crash_at=None):
        def save(state, path):
            if state["step"] == crash_at:
                path.write_bytes(b"half a checkpoint")
                raise Stopped
            steps.append(state["step"])
            real_save(state, path)

        steps = []
        options = ["--data", "data", "--epochs", "2", "--save-every", "1", "--checkpoint", checkpoint]
        monkeypatch.setattr(sys, "argv", [name, *options])
        monkeypatch.setattr(torch, "save", save)
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return torch.load(checkpoint), steps

    torch.set_num_threads(1)  # on busy cores, threads spend their time waiting for each other
    with torch.random.fork_rng(devices=[]):
        yield run
    torch.set_num_threads(threads)


def weights(checkpoint):
    return {name: checkpoint[name] for name in ("model", "artist", "critic") if name in checkpoint}


@pytest.mark.parametrize("name", WRITERS)
def test_a_stopped_run_ends_with_the_same_weights(run, name):
    WRITERS[name](Path("data"))
    whole, _ = run(name, "whole.pt")
    assert whole["step"] == 6
    for done in (1, 3, 5):  # inside each epoch, and after the first one's last batch
        with pytest.raises(Stopped):
            run(name, f"{done}.pt", crash_at=done + 1)
        resumed, steps = run(name, f"{done}.pt")
        assert (steps[0], resumed["step"]) == (done + 1, 6)
        torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert run(name, "whole.pt")[1] == [6]  # a finished run trains no further


def test_the_gan_draws_a_batch(run):
    vision_files.write_image_folder("data")
    run("gan", "gan.pt")
    for name in ("real.png", "fake.png"):
        with Image.open(name) as picture:
            assert picture.size == (8 * 34 + 2, 3 * 34 + 2)


@pytest.mark.parametrize("name", ["mnist", "cifar"])
def test_nothing_is_downloaded_unasked(run, name, monkeypatch):
    for dataset in ("MNIST", "CIFAR10"):
        monkeypatch.setattr(f"torchvision.datasets.{dataset}.download", lambda self: pytest.fail("downloaded"))
    with pytest.raises(RuntimeError, match="not found"):
        run(name, "none.pt")
