import pytest

from feedline.formats.tar import headers


@pytest.fixture(params=[1024, 5120, headers.WINDOW_BYTES])
def any_window(request, monkeypatch):
    """Small windows put their edge at every kind of place in a small archive."""
    monkeypatch.setattr(headers, "WINDOW_BYTES", request.param)
