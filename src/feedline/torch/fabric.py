"""Lightning Fabric sets a sampler's epoch from a count of passes that it neither saves nor lets anyone set."""

import sys
from itertools import islice
from traceback import walk_stack
from typing import Any

from feedline.torch.reader import parts_of


def restore_count_of_passes(loader: Any, epoch: int) -> None:
    """If Fabric's wrapper is starting this pass, tells it the epoch. Else a resumed run would repeat earlier orders."""
    # The wrapper refers to the loader and not the other way round, so it can only be found among the callers.
    for frame, _ in islice(walk_stack(sys._getframe()), 6):
        wrapper = frame.f_locals.get("self") if frame.f_code.co_qualname == "_FabricDataLoader.__iter__" else None
        if wrapper is not None and wrapper._dataloader is loader:
            wrapper._num_iter_calls = epoch + 1
            for part in parts_of(loader._index_sampler):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
                    return
