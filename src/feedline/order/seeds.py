"""Randomness as a hash of the seed, the epoch and the place. Saved states depend on every constant here."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Indices = NDArray[np.int64]
# One 64-bit word for all elements (an int), or one for each (an array of uint64). The same arithmetic serves both.
type Words = Any

MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


def scramble(words: Words) -> Words:
    """A bijection on 64 bits in which each input bit reaches every output bit (SplitMix64's constants)."""
    words = ((words ^ (words >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    words = ((words ^ (words >> 27)) * 0x94D049BB133111EB) & MASK
    return words ^ (words >> 31)


def combine(key: Words, words: Words) -> Words:
    """Hashes `words` under an already scrambled key."""
    return scramble((key + (words * GOLDEN & MASK)) & MASK)


def digest(*parts: str | int) -> int:
    """64 bits that stand for `parts`, the same in every process."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def digest_array(numbers: Indices) -> int:
    return int.from_bytes(hashlib.blake2b(numbers.astype("<i8").tobytes(), digest_size=8).digest(), "little")


@dataclass(frozen=True)
class Seed:
    """A user's seed, and the salt that keeps one stage's draws apart from another's."""

    value: int
    salt: int


@dataclass(frozen=True)
class Scope:
    """What a stage's draws depend on besides its own seed. It is handed down from stage to parent."""

    epoch: Words = 0  # an array where one request spans passes of a repeat
    salt: int = 0
    order_is_fixed: bool = False

    def key(self, seed: Seed) -> Words:
        return combine(combine(seed.salt, self.salt), self.epoch)

    def order_key(self, seed: Seed) -> Words:
        """The key for a stage that reorders: under a split, every epoch has the first one's order."""
        return (replace(self, epoch=0) if self.order_is_fixed else self).key(seed)

    def select(self, which: NDArray[Any]) -> Scope:
        """The scope of `indices[which]`, for a stage that splits or widens a request."""
        return self if isinstance(self.epoch, int) else replace(self, epoch=self.epoch[which])

    def inside(self, name: str | int) -> Scope:
        """The scope of one input of a mix, or of one lane."""
        return Scope(self.epoch, digest(self.salt, name), self.order_is_fixed)

    def repeated(self, times: int | None, passes: Words) -> Scope:
        """Each pass of a repeat is an epoch of its own to the stages before it."""
        return replace(self, epoch=((self.epoch * (times or GOLDEN) & MASK) + passes) & MASK)
