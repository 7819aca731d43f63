from itertools import islice

import pytest
import torch
from torch_data import seeded
from torchdata.stateful_dataloader import sampler as theirs

from feedline.torch import sampler as ours

MAKERS = [
    lambda module: module.RandomSampler(range(20)),
    lambda module: module.RandomSampler(range(20), True, 70, seeded()),
    lambda module: module.RandomSampler(range(20), False, 45, seeded()),
    lambda module: module.BatchSampler(module.RandomSampler(range(20)), 3, False),
    lambda module: module.BatchSampler(range(20), 3, True),
    lambda module: module.StatefulDistributedSampler(range(20), 3, 1),
]


@pytest.mark.parametrize("make", MAKERS)
def test_the_indices_are_torchdatas(make):
    def two_epochs(module):
        torch.manual_seed(0)
        sampler = make(module)
        return list(sampler), list(sampler), len(sampler)

    assert two_epochs(ours) == two_epochs(theirs)


@pytest.mark.parametrize("make", MAKERS)
def test_they_resume_by_themselves(make):
    first, second = make(ours), make(ours)
    list(first)
    list(islice(rest := iter(first), 4))
    if hasattr(first, "state_dict"):
        second.load_state_dict(first.state_dict())
        resumed = iter(second)
    else:
        (resumed := iter(second)).load_state_dict(rest.state_dict())
    assert (list(resumed), list(second)) == (list(rest), list(first))
