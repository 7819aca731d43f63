"""Ray probes outside addresses, so it runs only in a child process whose network has nothing but loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

import feedline as fl

HERE = Path(__file__).parent
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def namespace():
    if not find_spec("ray"):
        pytest.skip("needs ray")
    if shutil.which("unshare") and subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0:
        return LOOPBACK_ONLY
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("cannot make a network namespace")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("scenario", ["on_two_nodes", "on_a_local_cluster"])
def test_ray(namespace, scenario, tmp_path):
    with tempfile.TemporaryDirectory() as short, (tmp_path / "output").open("w") as output:  # sockets lie in it
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            "RAY_TMPDIR": short,
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),  # or Ray would write one into the home folder
            "RAY_USAGE_STATS_ENABLED": "0",
            "PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path]),
        }
        command = [*namespace, sys.executable, HERE / "cluster_scenarios.py", scenario]
        child = psutil.Popen(command, cwd=tmp_path, env=environment, stdout=output, stderr=output)
        try:
            status = child.wait(550)
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [child, *child.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
    assert status == 0, (tmp_path / "output").read_text()


def test_a_missing_ray_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"feedline\[ray\]"):
        fl.Loader(fl.range(3), method="ray")
