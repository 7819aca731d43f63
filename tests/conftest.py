import multiprocessing
import sys

import pytest
from helpers import SETTINGS

if sys.platform == "linux":  # torch's and torchdata's workers, which ours are compared with, get local classes
    multiprocessing.set_start_method("fork")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Keeps every test's indexes out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEEDLINE_CACHE", str(folder))
    return folder


@pytest.fixture(params=list(SETTINGS))
def settings(request):
    """Each way to run a loader. Under `auto`, the count of workers is a default too."""
    return SETTINGS[request.param] or {"method": "auto"}


@pytest.fixture(params=["tuned", "portable"])
def platform(request, monkeypatch):
    """Also forces the path that macOS and Windows take."""
    monkeypatch.setenv("FEEDLINE_PORTABLE", str(int(request.param == "portable")))
    return request.param
