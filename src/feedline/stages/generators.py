"""The global random generators of Python, NumPy and torch."""

import random
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class GlobalGenerators:
    """Their states at one moment."""

    python: Any
    numpy: Any
    torch: Any  # None until torch is imported

    @classmethod
    def save(cls) -> "GlobalGenerators":
        torch = sys.modules.get("torch")
        return cls(random.getstate(), np.random.get_state(), torch and torch.get_rng_state())

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        if self.torch is not None:
            sys.modules["torch"].set_rng_state(self.torch)

    def have_moved(self) -> bool:
        now = self.save()
        same_torch = self.torch is None or self.torch.equal(now.torch)
        return not (same_torch and self.python == now.python and all(map(np.array_equal, self.numpy, now.numpy)))


def seed_globals(key: int | None) -> None:
    """None takes fresh entropy."""
    # All three are Mersenne Twisters: with one seed they would draw the same bits.
    random.seed(key)
    np.random.seed(key and key >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(random.getrandbits(64) if key is None else key)
