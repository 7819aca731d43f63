"""Exact resumes under Lightning's Trainer and Fabric.

Lightning has no public hook between preparing a loader and first reading it, nor a public form of its progress. So
this leans on the fit loop's private names, but only in a fit that has one of feedline's loaders.
"""

import sys
from collections.abc import Mapping
from typing import Any

from feedline.errors import StateError
from feedline.extras import require
from feedline.integrations.lightning_tracking import Place, Tracked
from feedline.integrations.loaders import is_loader, length_of
from feedline.loader import Loader
from feedline.runtime.merging import merge_states
from feedline.stages.generators import GlobalGenerators
from feedline.stages.snapshots import freeze, thaw

# Either package's Trainer takes the other's callbacks, and importing a second one takes seconds.
_lightning: Any = sys.modules.get("pytorch_lightning") or require("lightning.pytorch", "lightning")

from feedline.integrations.distributed import cpu_group, data_parallel, dist, gather_state  # noqa: E402

_KEY = "feedline"
_SEAM = "_load_combined_loader_states"  # the fit loop calls it after preparing its loaders, and before `iter`


class ExactResume(_lightning.Callback):  # type: ignore[misc]
    """Makes `fit(ckpt_path=...)` go on with the first batch that was not trained on, on every rank.

    Lightning adds it to every Trainer by itself, through feedline's entry point. It keeps nothing, so two do no harm.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if fit := _fit(trainer):
            fit.saved = None
        elif stage == "fit" and hasattr(trainer.fit_loop, _SEAM):
            setattr(trainer.fit_loop, _SEAM, _Fit(trainer.fit_loop))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if (fit := _fit(trainer)) and _KEY in checkpoint and not fit.saved:
            fit.load(checkpoint)
            self.on_fit_start(trainer, pl_module)  # some strategies load after that hook

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if (fit := _fit(trainer)) and fit.saved:
            # `estimated_stepping_batches` prepares the loaders early, and Lightning would not come back to them.
            trainer.fit_loop._combined_loader = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if (fit := _fit(trainer)) and fit.saved:
            fit.finish_loading()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if (fit := _fit(trainer)) and fit.loaders and trainer.fit_loop._data_fetcher.done:
            fit.ran_out_at = trainer.fit_loop.epoch_loop.batch_progress.total.ready

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if (fit := _fit(trainer)) and fit.loaders and _KEY not in checkpoint:
            checkpoint[_KEY] = fit.dump()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        for loader in fit.loaders if (fit := _fit(trainer)) else ():
            loader.release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


def _fit(trainer: Any) -> _Fit | None:
    fit = getattr(trainer.fit_loop, _SEAM, None)
    return fit if isinstance(fit, _Fit) and trainer.state.fn == "fit" else None


class _Fit:
    """Takes the place of the fit loop's method for loading its loaders' states."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self.loaders: list[Tracked] = []
        self.saved: dict[str, Any] | None = None  # from loading a checkpoint until training starts
        self.ran_out_at: int | None = None  # a loader can end sooner than Lightning expects
        self._is_between_epochs = False

    def __call__(self) -> None:
        loop, combined = self._loop, self._loop._combined_loader
        given = [each.loader if isinstance(each, Tracked) else each for each in combined.flattened]
        tracked = [self._track(each) if is_loader(each) else each for each in given]
        self.loaders = [each for each in tracked if isinstance(each, Tracked)]
        if self.loaders:
            combined.flattened = given  # which is what `trainer.train_dataloader` shows
            combined._flattened = tracked
        if self.saved and loop.is_resuming:
            self._restore(self.saved)
        getattr(type(loop), _SEAM)(loop)

    def dump(self) -> dict[str, Any]:
        """A collective. The states are not merged yet, so that saving works whatever the ranks' pipelines are."""
        loop, progress = self._loop, self._loop.epoch_loop.batch_progress
        is_last = progress.is_last_batch or self.ran_out_at == progress.total.ready
        # Whether the next batch to be trained on is an epoch's first. That may be one whose step has failed.
        is_over = not progress.current.processed or (is_last and progress.total.ready == progress.total.processed)
        # The DataLoader takes seeds from the global generators, which Lightning does not save.
        draws = not all(isinstance(each.loader, Loader) for each in self.loaders)
        own = {
            "places": [tuple(each.place(is_over)) for each in self.loaders],
            "generators": freeze(list(vars(GlobalGenerators.save()).values())) if draws else None,
        }
        ranks = [own] * min(loop.trainer.world_size, data_parallel()[1])  # a Trainer may run alone in a larger job
        if len(ranks) > 1:
            dist.all_gather_object(ranks, own, cpu_group())
        return {
            "ranks": ranks,
            "is_epoch_over": is_over,
            "lengths": self._lengths(),
            "reloaded_at": loop._last_train_dl_reload_epoch,
            "consumed": list(getattr(loop._combined_loader._iterator, "_consumed", [])),
        }

    def load(self, checkpoint: dict[str, Any]) -> None:
        self.saved = saved = checkpoint[_KEY]
        self._is_between_epochs = _settle_progress(checkpoint["loops"]["fit_loop"], saved["is_epoch_over"])

    def finish_loading(self) -> None:
        loop, saved, self.saved = self._loop, self.saved, None
        assert saved
        loop._last_train_dl_reload_epoch = saved["reloaded_at"]
        if self._is_between_epochs:  # with max_steps, Lightning takes every resume to be mid-epoch
            loop.epoch_loop.restarting = False
            loop.epoch_loop.on_iteration_done()
            loop.on_iteration_done()
        elif saved["is_epoch_over"]:  # only its hooks are left, but Lightning may ask for one more batch
            loop._data_fetcher.batches, loop._data_fetcher.done = [], True
        else:
            if consumed := getattr(loop._combined_loader._iterator, "_consumed", None):
                consumed[:] = [now or then for now, then in zip(consumed, saved["consumed"] or consumed, strict=True)]
            _restore_generators(loop.trainer, saved["ranks"])  # again: a batch that was read ahead has drawn twice

    def _track(self, loader: Any) -> Tracked:
        if known := [each for each in self.loaders if each.loader is loader]:
            return known[0]
        if isinstance(loader, Loader) and loader.epoch == 0 and not loader.next_index:
            loader.set_epoch(self._loop.trainer.current_epoch)  # or each reloaded one would give epoch 0's order
        return Tracked(loader, self._loop)

    def _lengths(self) -> list[int | None]:
        return [length_of(each) for each in self.loaders]

    def _restore(self, saved: dict[str, Any]) -> None:
        trainer, ranks, is_over = self._loop.trainer, saved["ranks"], saved["is_epoch_over"]
        every = trainer.reload_dataloaders_every_n_epochs
        is_reload_due = every and trainer.current_epoch - saved["reloaded_at"] >= every
        if len(saved["lengths"]) != len(self.loaders) and not is_reload_due:
            raise StateError(
                f"The checkpoint is of {len(saved['lengths'])} feedline loaders, and this fit has {len(self.loaders)}. "
                f"Give it the same loaders, or delete the checkpoint's key {_KEY!r}."
            )
        for number, loader in enumerate(self.loaders[: len(saved["lengths"])]):
            try:
                loader.restore(_own_place(trainer, [Place(*rank["places"][number]) for rank in ranks]), is_over)
            except StateError:
                if not is_reload_due:  # else the new epoch may well have other data
                    raise
        if not is_over and saved["lengths"] != self._lengths():
            raise StateError(
                f"An epoch had {saved['lengths']} batches and now has {self._lengths()}, so Lightning's count of them "
                "would end this one at the wrong place. Keep the global batch size, or resume from an epoch's end."
            )
        _restore_generators(trainer, ranks)


def _own_place(trainer: Any, places: list[Place]) -> Place:
    if len(places) == trainer.world_size:
        return places[int(trainer.global_rank)]
    return Place(merge_states(place.state for place in places), all(place.is_pass_over for place in places))


def _restore_generators(trainer: Any, ranks: list[dict[str, Any]]) -> None:
    if len(ranks) == trainer.world_size and (frozen := ranks[trainer.global_rank]["generators"]):
        GlobalGenerators(*thaw(frozen)).restore()


def _settle_progress(loop: dict[str, Any], is_epoch_over: bool) -> bool:
    """Rewrites the saved counters as plainly within an epoch or between two, and says if it is between.

    From other moments Lightning miscounts: it drops the rest of a stopped epoch, or adds a batch to a finished one.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    at_batch_end = batches["total"]["completed"] < batches["total"]["processed"]
    is_closed = epochs["total"]["processed"] == epochs["total"]["started"]
    is_between = is_epoch_over and (at_batch_end or is_closed or not batches["current"]["processed"])
    number = epochs["current"]["processed"] - (is_closed and not is_between)
    if is_between and batches["current"]["processed"] and not is_closed:
        number += 1
    for span in ("total", "current"):
        begun = number + (not is_between)
        epochs[span].update(ready=begun, started=begun, processed=number, completed=number)
        done = 0 if is_between and span == "current" else batches[span]["processed"]
        batches[span].update(ready=done, started=done, processed=done)
        if is_between:
            batches[span]["completed"] = done
    batches["is_last_batch"] = is_epoch_over and not is_between
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] += is_between and at_batch_end
    return bool(is_between)


class EveryRank:
    """Stands for a loader in `fabric.save` and `fabric.load`, which would keep rank 0's state alone.

    >>> state = {"model": model, "data": EveryRank(loader)}
    """

    def __init__(self, loader: Any) -> None:
        self._loader = getattr(loader, "_dataloader", loader)  # inside what `setup_dataloaders` returns

    @property
    def epoch(self) -> int:
        """The loader's, which Fabric's wrapper hides."""
        return int(self._loader.epoch)

    def state_dict(self) -> dict[str, Any]:
        return gather_state(self._loader)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)
