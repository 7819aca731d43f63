"""Training jobs for test_accelerate.py: `python hugging_face_jobs.py FOLDER`. Each rank of each run is a fork."""

import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import datasets
import torch
import transformers
from accelerate import Accelerator
from datasets.distributed import split_dataset_by_node

import feedline as fl
from feedline.integrations.accelerate import prepare
from feedline.integrations.transformers import Trainer
from feedline.torch import DataLoader

RANK = WORLD = BATCH = None  # set in each fork
SAMPLES, ACCUMULATION, EPOCHS = 28, 3, 3  # 7 batches, so an epoch's last step is short
STOPS = 4, 6  # optimizer steps: inside the second epoch, and at its end
reads = []


def sample(index, noise=0.0):
    reads.append(index)
    return {"number": index, "x": torch.tensor([index / SAMPLES + noise])}


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return sample(index, torch.rand(()).item())


def sharded(dataset):
    return fl.Loader(dataset.batch(BATCH), workers=0, output="torch")


def indexed():
    return sharded(fl.range(SAMPLES).shuffle(seed=0).shard(RANK, WORLD, remainder="drop").map(sample))


def per_rank():
    """It has no length. On two ranks, one has a batch more than the other."""
    numbers = fl.range(SAMPLES + 2).shard(RANK, WORLD, remainder="uneven").shuffle(seed=0)
    return sharded(numbers.filter(lambda number: number not in (0, 2)).map(sample))


def drop_in():
    sampler = torch.utils.data.DistributedSampler(Noisy(), WORLD, RANK)
    return DataLoader(Noisy(), BATCH, sampler=sampler)


def drop_in_stream():
    rows = datasets.Dataset.from_dict({"number": range(SAMPLES)}).to_iterable_dataset(14)
    return DataLoader(split_dataset_by_node(rows.map(lambda row: sample(row["number"])), RANK, WORLD), BATCH)


class Model(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(1, 1)
        self.seen, self.reads_before_first = [], None
        reads.clear()

    def forward(self, x, number):
        self.reads_before_first = self.reads_before_first or list(reads)
        self.seen.append(number.tolist())
        return {"loss": super().forward(torch.nn.functional.dropout(x, 0.1)).square().mean()}

    def report(self, **more):
        weights = [self.weight.item(), self.bias.item()]
        return {"seen": self.seen, "weights": weights, "first_reads": self.reads_before_first, **more}


def with_accelerate(build, folder, stop):
    accelerator, plain = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION), Model()
    model, loader, optimizer = prepare(accelerator, plain, build(), torch.optim.SGD(plain.parameters(), 0.1))
    steps, syncs = stop or 0, []
    if stop:
        accelerator.load_state(folder / f"checkpoint-{stop}")
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            syncs.append(accelerator.sync_gradients)
            steps += accelerator.sync_gradients
            if accelerator.sync_gradients and not stop and steps in STOPS:
                accelerator.save_state(folder / f"checkpoint-{steps}")
    return plain.report(syncs=syncs)


def with_trainer(build, folder, stop, accumulation=ACCUMULATION):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=9,
        gradient_accumulation_steps=accumulation,
        learning_rate=0.1,
        save_strategy="no" if stop else "steps",
        save_steps=2,
        report_to="none",
        disable_tqdm=True,
    )
    model = Model()
    Trainer(model, arguments, train_dataset=build()).train(stop and str(folder / f"checkpoint-{stop}"))
    return model.report()


def complaint(action):
    try:
        action()
    except (ValueError, fl.StateError) as error:
        return str(error)


def run(folder, phase, rank, world, port):
    global RANK, WORLD, BATCH
    RANK, WORLD, BATCH = rank, world, 4 // world
    if world > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    results = {}
    for job in with_accelerate, with_trainer:
        for build in [indexed] if phase == "resized" else [indexed, per_rank, drop_in, drop_in_stream]:
            name = f"{job.__name__} {build.__name__}"
            for stop in [None] if phase == "whole" else STOPS:
                results[f"{name} {stop}"] = job(build, folder / name, stop)
    if phase == "resumed":
        accelerator = Accelerator(cpu=True)
        whole = [sharded(fl.range(8)), DataLoader(range(8), shuffle=True)]
        results["unsharded"] = [complaint(lambda loader=loader: prepare(accelerator, loader)) for loader in whole]
        results["other steps"] = complaint(lambda: with_trainer(indexed, folder / "with_trainer indexed", 4, 1))
    (folder / f"{phase}-{RANK}.json").write_text(json.dumps(results))


def launch(folder, phase, world):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(folder, phase, rank, world, port), daemon=True) for rank in range(world)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        assert rank.exitcode == 0


for size in 1, 2:
    launch(Path(sys.argv[1], str(size)), "whole", size)
    launch(Path(sys.argv[1], str(size)), "resumed", size)
launch(Path(sys.argv[1], "2"), "resized", 1)
