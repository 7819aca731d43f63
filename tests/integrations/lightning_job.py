"""Trains under Lightning. `first` runs straight through and saves everywhere; `again` resumes from each checkpoint."""

import functools
import importlib
import json
import logging
import os
import sys
import warnings
from pathlib import Path

import torch

import feedline as fl
from feedline.torch import DataLoader

pl = importlib.import_module(os.environ.get("LIGHTNING", "lightning.pytorch"))
utilities = importlib.import_module(f"{pl.__name__}.utilities")

from feedline.integrations.distributed import data_parallel  # noqa: E402
from feedline.integrations.lightning import EveryRank, ExactResume  # noqa: E402


def numbers(count=8):
    return fl.range(count).shuffle(seed=1)


def native(dataset, workers=0):
    return fl.Loader(dataset.batch(2), workers=workers, output="torch")


def stream(count=8):
    return native(numbers(count + 1).filter(bool))


def stock(trainer):
    return drop_in(kind=torch.utils.data.DataLoader)


def drop_in(count=8, kind=DataLoader, **options):
    return kind(range(count), 2, shuffle=True, **{"generator": torch.Generator().manual_seed(1), **options})


class Rows(torch.utils.data.IterableDataset):
    """Each rank has its own, and it has a state."""

    done = 0

    def __iter__(self):
        while self.done < 8:
            self.done += 1
            yield 100 * data_parallel()[0] + self.done
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def lanes():
    return native(fl.lanes(2, lambda part: part(fl.range(16)).shuffle(seed=1).repeat()).shard(*data_parallel()))


def sharded():
    rank, size = data_parallel()
    return fl.Loader(numbers(16).shard(rank, size, remainder="drop").batch(4 // size), workers=0, output="torch")


def both(name, options):
    return {
        f"loader, {name}": (lambda _: native(numbers()), options),
        f"drop-in, {name}": (lambda _: drop_in(), options),
    }


KEPT = {}


def kept(name, make):
    return lambda trainer: KEPT.setdefault((name, trainer), make())


RELOAD = {"reload_dataloaders_every_n_epochs": 1}
STEPS = {"max_steps": 12, "max_epochs": -1}
ALONE = {
    **both("plain", {}),
    **both("validation", {"limit_val_batches": 1, "val_check_interval": 2}),
    **both("accumulation", {"accumulate_grad_batches": 3}),
    **both("limit", {"limit_train_batches": 3}),
    **both("steps", STEPS),
    **both("reload", RELOAD),
    **both("reload every other", {"reload_dataloaders_every_n_epochs": 2}),
    "threads": (lambda _: native(numbers(), workers=2), {}),
    "global seed": (lambda _: drop_in(generator=None), {}),
    "workers": (lambda _: drop_in(num_workers=1, persistent_workers=True), {}),
    "growing data": (lambda trainer: native(numbers(6 + 2 * trainer.current_epoch)), RELOAD),
    "stream": (lambda _: stream(), {}),
    "stream, validation": (lambda _: stream(), {"limit_val_batches": 1}),
    "stream, steps": (lambda _: stream(), STEPS),
    "stream, high limit": (lambda _: stream(), {"limit_train_batches": 9}),
    "stream, reload": (lambda _: stream(), RELOAD),
    "stream, kept": (kept("stream", stream), RELOAD),
    "endless": (lambda _: native(numbers().repeat()), STEPS),
    "endless, limit": (lambda _: native(numbers().repeat()), {"limit_train_batches": 3}),
    "iterable": (lambda _: DataLoader(Rows(), 2), {}),
    "several": (lambda _: {"a": native(numbers(6)), "b": drop_in(4), "c": native(numbers())}, {}),
    "several streams": (lambda _: [stream(6), stream(8), stream(4)], {}),
    "longest": (lambda _: utilities.CombinedLoader([native(numbers(4)), drop_in()], "max_size"), {}),
}
RANKS = {
    "sharded": (lambda _: sharded(), {}),
    "lanes": (lambda _: lanes(), {"max_steps": 6, "max_epochs": -1}),
    "rebuilt": (lambda _: drop_in(16), {}),
    "iterable": (lambda _: DataLoader(Rows(), 2), {}),
}


def plain(batch):
    if isinstance(batch, (dict, list)):
        return [plain(each) for each in (batch.values() if isinstance(batch, dict) else batch)]
    return None if batch is None else batch.tolist()


class Data(pl.LightningDataModule):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make(self.trainer)

    def val_dataloader(self):
        return drop_in(2)


class Model(pl.LightningModule):
    def __init__(self, estimates=False):
        super().__init__()
        self.weight, self.seen, self.estimates = torch.nn.Parameter(torch.zeros(())), [], estimates

    def training_step(self, batch, index):
        self.seen.append([self.current_epoch, index, self.global_step, plain(batch)])
        return self.weight * 2

    def validation_step(self, batch, index):
        pass

    def configure_optimizers(self):
        if self.estimates:
            self.trainer.estimated_stepping_batches  # noqa: B018
        return torch.optim.SGD(self.parameters(), 0.1)


class Saver(pl.callbacks.Checkpoint):
    """Saves at each of these (hook, batches trained on)."""

    def __init__(self, folder, moments):
        self.folder, self.moments = folder, moments

    def save(self, hook, trainer, model):
        if (hook, len(model.seen)) in self.moments:
            trainer.save_checkpoint(self.folder / f"{hook}-{len(model.seen)}.ckpt")

    def on_train_batch_start(self, trainer, model, *_):
        self.save("before", trainer, model)

    def on_train_batch_end(self, trainer, model, *_):
        self.save("batch", trainer, model)

    def on_validation_end(self, trainer, model):
        self.save("validation", trainer, model)

    def on_train_epoch_start(self, trainer, model):
        self.save("start", trainer, model)

    def on_train_epoch_end(self, trainer, model):
        self.save("epoch", trainer, model)


MOMENTS = {("batch", n) for n in (2, 3, 4, 5)} | {("before", 3), ("start", 4), ("validation", 4), ("validation", 6)}
MOMENTS |= {("epoch", n) for n in (3, 4, 8)}


def fit(make, options, path=None, saver=None, has_callback=True, estimates=False):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    if "LOCAL_RANK" in os.environ:
        quiet |= {"devices": 2, "strategy": "ddp"}
    options = {"max_epochs": 3, "limit_val_batches": 0, "enable_checkpointing": bool(saver), **quiet, **options}
    trainer = pl.Trainer(accelerator="cpu", callbacks=[saver] if saver else [], **options)
    assert any(isinstance(each, ExactResume) for each in trainer.callbacks), "the entry point is not installed"
    trainer.callbacks = [each for each in trainer.callbacks if has_callback or not isinstance(each, ExactResume)]
    trainer.fit(model := Model(estimates), datamodule=Data(make), ckpt_path=path, weights_only=True)
    return trainer, model.seen


def first(folder, make, options):
    torch.manual_seed(0)
    seen = fit(make, options, saver=Saver(folder, MOMENTS))[1]
    torch.manual_seed(0)
    stopped, part = fit(make, {**options, "max_steps": 5})
    stopped.save_checkpoint(folder / f"stopped-{len(part)}.ckpt")
    return seen


def again(folder, make, options):
    """What follows each checkpoint. One run also saves, and is resumed in its turn."""
    results = {}
    for path in sorted(folder.glob("*.ckpt")):
        saver = Saver(folder / "second", {("batch", 2)}) if path.stem == "batch-4" else None
        results[path.stem] = fit(make, options, path, saver, estimates=path.stem == "batch-5")[1]
    results["twice-6"] = fit(make, options, folder / "second/batch-2.ckpt")[1]
    return results


def failure(action):
    try:
        action()
    except fl.StateError as error:
        return str(error)


def under_fabric(folder, phase, name):
    fabric = importlib.import_module("lightning.fabric").Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    results = {}
    for count in (2, 4, 6, 8) if phase == "again" else (0,):
        loader = RANKS[name][0](None)
        loader = loader if isinstance(loader, fl.Loader) else fabric.setup_dataloaders(loader)
        state = {"data": EveryRank(loader) if name in ("lanes", "iterable") else loader, "seen": 0}
        if count:
            fabric.load(folder / f"{count}.ckpt", state)
        seen = results[f"batch-{count}"] = []
        while state["seen"] < 12:
            for batch in loader:
                seen.append(plain(batch))
                state["seen"] += 1
                if not count:
                    fabric.save(folder / f"{state['seen']}.ckpt", state)
                if state["seen"] == 12:
                    break
    return results if phase == "again" else seen


def main(root, phase, suite):
    results, step = {}, {"first": first, "again": again}[phase]
    for name, scenario in (RANKS if suite == "ranks" else ALONE).items():
        if suite != "one" or name == "stream":
            results[name] = step(root / name, *scenario)
    if suite == "ranks":
        results |= {f"fabric, {name}": under_fabric(root / "fabric" / name, phase, name) for name in RANKS}
    if phase == "again" and suite == "ranks":
        for name in ("lanes", "iterable"):
            state = torch.load(root / name / "batch-2.ckpt")["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]
            results[f"rank 0's {name}"] = failure(lambda: RANKS[name][0](None).load_state_dict(state))  # noqa: B023
    if phase == "again" and suite == "alone":
        mid, end = (root / "loader, plain" / f"{name}.ckpt" for name in ("batch-2", "epoch-4"))
        larger = lambda _: fl.Loader(numbers().batch(4), workers=0, output="torch")  # noqa: E731
        results["larger batches"] = [failure(lambda: fit(larger, {}, mid)), fit(larger, {}, end)[1]]
        results["other data"] = failure(lambda: fit(lambda _: native(numbers(10)), {}, mid))
        results["no callback"] = fit(*ALONE["loader, plain"], mid, has_callback=False)[1]
        results["stock"] = [fit(stock, {}, has_callback=each)[1] for each in (True, False)]
    if phase == "again" and suite == "one":
        results["fewer ranks"] = {
            name: fit(*RANKS[name], root.parent / "ranks" / name / "batch-2.ckpt")[1]
            for name in RANKS
            if name in ("sharded", "lanes")
        }
    (root / f"{phase}-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for name, module in list(sys.modules.items()):
        if name.endswith("fabric.utilities.registry"):  # each of hundreds of Trainers would scan all packages
            module.entry_points = functools.cache(module.entry_points)
    main(Path(sys.argv[1]), *sys.argv[2:])
