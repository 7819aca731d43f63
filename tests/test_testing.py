import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import run_script

import feedline as fl


@pytest.mark.parametrize("block", [0, 1])
def test_the_manuals_own_stages_work(tmp_path, block):
    manual = (Path(__file__).parents[1] / "docs" / "custom.md").read_text()
    assert run_script(tmp_path, re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[block]) == ""


def test_a_stage_with_hidden_state_is_caught():
    counter = itertools.count()

    @dataclass(frozen=True)
    class Numbered(fl.WindowStage):
        def process(self, elements, rng):
            return [next(counter) for _ in elements]

    with pytest.raises(AssertionError, match="restore at step 0, batch 0"):
        fl.testing.assert_resumable(fl.range(9).then(Numbered, window=2))


def test_a_function_that_depends_on_where_it_runs_is_caught():
    import os

    with pytest.raises(AssertionError, match="process"):
        fl.testing.assert_resumable(fl.range(9).map(lambda n: os.getpid()))
