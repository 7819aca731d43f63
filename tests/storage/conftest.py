import pytest
import servers
from helpers import numbered_tar

from feedline.storage.remote import store


@pytest.fixture
def loopback(monkeypatch):
    refused = servers.keep_to_loopback(monkeypatch)
    monkeypatch.setattr(store, "FIRST_PAUSE", 0.005)
    yield
    assert not refused


@pytest.fixture
def web(loopback):
    with servers.Web() as server:
        yield server


@pytest.fixture
def tar(tmp_path):
    """The bytes of an archive whose samples hold these numbers."""
    return lambda numbers, mode="w": numbered_tar(tmp_path / "made", numbers, mode).read_bytes()
