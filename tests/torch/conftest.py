import warnings

import pytest


@pytest.fixture(autouse=True)
def few_cores_are_fine():
    warnings.filterwarnings("ignore", "This DataLoader will create|Lambda function is not")
