import asyncio
import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import epochs

import feedline as fl
from feedline.integrations import orbax

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("orbax"), reason="needs Orbax")
EXAMPLE = Path(__file__).parents[2] / "examples" / "jax_training.py"
TWO_DEVICES = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}


def job(action, folder, size):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("orbax_job.py"), action, folder, str(port)]
    # JAX would send even loopback connections to a proxy.
    env = {name: value for name, value in TWO_DEVICES.items() if not name.lower().endswith("_proxy")}
    processes = [subprocess.Popen([*command, str(rank), str(size)], env=env) for rank in range(size)]
    try:
        assert [process.wait(90) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
            process.wait()
    first, *others = (json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(size))
    assert all(other == first for other in others)
    return first


def test_two_processes_resume_as_two_and_as_one(tmp_path):
    whole = job("save", tmp_path, 2)
    plain = [*epochs(fl.range(50).shuffle(seed=0).batch(8, drop_remainder=True), 2)]
    assert whole["indexed"] == [batch[::2] + batch[1::2] for epoch in plain for batch in epoch]
    assert job("resume", tmp_path, 2) == {name: batches[2:] for name, batches in whole.items()}
    alone = job("resume", tmp_path, 1)
    for name in ("indexed", "lanes"):
        assert [batch[::2] + batch[1::2] for batch in alone[name]] == whole[name][2:]
    assert "fl.lanes" in alone["own"]


def test_a_missing_part_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax, "require", lambda module, extra: None)  # keeps JAX out of this process
    loader = fl.Loader(fl.range(3))
    (tmp_path / "process-0.json").write_text(json.dumps({"processes": 2, "state": loader.state_dict()}))
    with pytest.raises(fl.StateError, match=r"process-1\.json is missing"):
        asyncio.run(orbax.Checkpointable(loader).load(tmp_path))


def test_a_missing_orbax_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ModuleNotFoundError, match=r"feedline\[jax\]"):
        orbax.Checkpointable(fl.Loader(fl.range(3)))


def test_the_example_ends_with_the_same_weights_after_a_restart(tmp_path):
    def train(name, steps):
        command = [sys.executable, EXAMPLE, tmp_path / name, "--steps", str(steps)]
        run = subprocess.run(command, env=TWO_DEVICES, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return run.stdout.splitlines()

    whole, before, after = train("whole", 40), train("parts", 10), train("parts", 40)
    assert (len(before), before + after) == (1, whole)
    assert float(whole[-1].split()[3].rstrip(",")) < float(whole[0].split()[3].rstrip(",")) / 10
