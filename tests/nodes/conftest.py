import gc

import pytest


@pytest.fixture(autouse=True)
def no_node_is_left_running():
    """A caught exception keeps its frames, and so their nodes and workers, until the collector comes."""
    yield
    gc.collect()
