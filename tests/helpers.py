"""Shared by the tests."""

import io
import json
import subprocess
import sys
import tarfile
import textwrap
import time

import numpy as np

import feedline as fl

INLINE = {"workers": 0}
THREADS = {"workers": 3, "method": "thread"}
PROCESSES = {"workers": 2, "method": "process"}
SETTINGS = {"inline": INLINE, "auto": {}, "threads": THREADS, "processes": PROCESSES}


def plain(value):
    """Arrays as lists, so that batches compare with ==."""
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(member) for member in value]
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def epochs(dataset, count, **settings):
    with fl.Loader(dataset, **(settings or INLINE)) as loader:
        return [plain(list(loader)) for _ in range(count)]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def restored(dataset, state, **settings):
    loader = fl.Loader(dataset, **(settings or INLINE))
    loader.load_state_dict(state)
    return loader


def take(loader, count):
    batches = iter(loader)
    return [plain(next(batches)) for _ in range(count)]


def state_after(dataset, count, **settings):
    with fl.Loader(dataset, **(settings or INLINE)) as loader:
        take(loader, count)
        return saved(loader)


def write_tar(path, samples, mode="w"):
    with tarfile.open(path, mode) as tar:
        for sample in samples:
            for field, data in sample.items():
                if field != "__key__":
                    member = tarfile.TarInfo(f"{sample['__key__']}.{field}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return path


def numbered_tar(path, numbers, mode="w"):
    return write_tar(path, [{"__key__": f"k{n}", "cls": b"%d" % n} for n in numbers], mode)


def start_script(folder, source, name="script.py", **options):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, str(path)], cwd=folder, **pipes, **options)


def run_script(folder, source, **options):
    """The output of a program that must end well and say nothing on stderr."""
    with start_script(folder, source, **options) as process:
        out, err = process.communicate(timeout=90)
    assert (process.returncode, err) == (0, "")
    return out


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
