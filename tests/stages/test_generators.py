import random

import numpy as np
import pytest
import torch

from feedline.stages.generators import GlobalGenerators, Watch

DRAWS = [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: torch.rand(1).item()]


@pytest.mark.parametrize("draw", DRAWS)
def test_what_a_watch_reports_is_enough_to_draw_the_same_again(draw):
    known, watch = GlobalGenerators.save(), Watch()
    for _ in range(700):  # past a refill of the 624 words, and through normals that are made in pairs
        drawn = draw()
        known.restore()
        assert draw() == drawn
        known = known.then(watch.moved())
