import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_script

import feedline as fl

needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
FOUR_DEVICES = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}


@needs_jax
def test_scenarios_on_four_devices():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("jax_scenarios.py")]
    run = subprocess.run(command, env=FOUR_DEVICES, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@needs_jax
def test_a_program_may_end_while_batches_are_being_sent(tmp_path):
    source = """
        import numpy as np
        import feedline as fl

        loader = fl.Loader(fl.range(9).repeat().map(lambda x: np.full(1 << 20, x)).batch(4), output="jax")
        print(next(iter(loader))[3, 0])
    """
    assert run_script(tmp_path, source, env=FOUR_DEVICES) == "3\n"


def test_a_missing_jax_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ModuleNotFoundError, match=r"feedline\[jax\]"):
        fl.Loader(fl.range(3), output="jax")
