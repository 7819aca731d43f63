import io
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

DEMO = Path(__file__).parents[1] / "examples" / "demo.py"
SUCCESS = "The weights equal those of the uninterrupted run, bit for bit."


@pytest.fixture
def run_demo(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda *arguments: subprocess.run([sys.executable, DEMO, *arguments], capture_output=True, text=True)


def photo_members(count=120):
    rng = np.random.default_rng(0)
    members = {}
    for index in range(count):
        jpeg = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).save(jpeg, "JPEG")
        members |= {f"{index:03}.jpg": jpeg.getvalue(), f"{index:03}.cls": b"%d\n" % (index % 3 * 500)}
    return members


def write_shard(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            if content is not None:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return path


def test_killed_run_ends_with_the_same_weights(run_demo):
    result = run_demo()
    assert result.returncode == 0, result.stderr
    assert "(exit code -9)" in result.stdout or sys.platform == "win32"
    assert "Warning" not in result.stderr
    assert "20 of 45 batches into epoch 2" in result.stdout
    assert SUCCESS in result.stdout
    assert float(result.stdout.partition("held-out images: ")[2].partition("%")[0]) > 85


def test_runs_on_the_users_shards(run_demo, tmp_path):
    members = photo_members() | {"119.json": b"only this sample has it, and it is not JSON"}
    result = run_demo("--data", write_shard(tmp_path / "own.tar", members))
    assert result.returncode == 0, result.stderr
    assert "96 training images of 3 classes" in result.stdout
    assert SUCCESS in result.stdout


@pytest.mark.parametrize(
    ("count", "changes", "reason"),
    [
        (10, {}, "only 10 samples"),
        (120, {"007.cls": None}, "there is no 007.cls"),
        (120, {"007.jpg": None}, "there is no 007.jpg"),
        (120, {"007.cls": b"cat"}, "not a class number"),
        (120, {"007.jpg": b"not an image"}, "007"),
    ],
)
def test_says_why_shards_do_not_fit(run_demo, tmp_path, count, changes, reason):
    result = run_demo("--data", write_shard(tmp_path / "own.tar", photo_members(count) | changes))
    assert result.returncode == 2
    assert reason in result.stderr
    assert "Traceback" not in result.stderr


def test_says_when_the_shards_are_missing(run_demo, tmp_path):
    result = run_demo("--data", tmp_path / "absent.tar")
    assert result.returncode == 2
    assert "Cannot use" in result.stderr
