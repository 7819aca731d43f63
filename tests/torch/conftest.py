import warnings
from multiprocessing import resource_tracker

import pytest


@pytest.fixture(autouse=True)
def few_cores_are_fine():
    warnings.filterwarnings("ignore", "This DataLoader will create|Lambda function is not")


@pytest.fixture(autouse=True)
def no_tracker_is_left():
    """`spawn` starts one, and other tests count this process's children."""
    yield
    resource_tracker._resource_tracker._stop()
