import json
import os
import runpy
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import feedline as fl

JOB = Path(__file__).with_name("ddp_job.py")


def torchrun(folder, ranks, *command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, *map(str, command)],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=200,
    )


def global_batches(entries):
    """For each step and each loader, the ranks' samples in the order in which they were dealt."""
    steps = {}
    for entry in sorted(entries, key=lambda entry: entry["rank"]):
        steps.setdefault(entry["step"], []).append(entry["ids"])
    return {step: np.transpose(ids, (1, 2, 0)).reshape(len(ids[0]), -1).tolist() for step, ids in steps.items()}


def logged(folder, name):
    return global_batches(
        json.loads(line) for path in folder.glob(f"{name}-*") for line in path.read_text().splitlines()
    )


@pytest.mark.timeout(400)
def test_a_job_whose_rank_is_killed_resumes_on_one_rank_and_on_four(tmp_path):
    entries = []
    weights = runpy.run_path(str(JOB))["train"](entries.append)
    reference = global_batches(entries)
    assert list(reference) == list(range(1, 25))

    killed = torchrun(tmp_path, 2, JOB, "killed", 7)
    assert "SIGKILL" in killed.stderr
    assert [logged(tmp_path, "killed")[step] for step in range(1, 7)] == [reference[step] for step in range(1, 7)]
    for ranks in (1, 4):
        resumed = torchrun(tmp_path, ranks, JOB, f"on{ranks}", 0)
        assert resumed.returncode == 0, resumed.stderr
        assert logged(tmp_path, f"on{ranks}") == {step: reference[step] for step in range(6, 25)}
        assert json.loads(resumed.stdout) == pytest.approx(weights, rel=1e-9)


OWN_STATES = """
    import json, sys
    from itertools import islice
    import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.utils.data import DistributedSampler, IterableDataset
    import feedline as fl
    from feedline.torch import DataLoader, data_parallel, full_sync, gather_state

    dist.init_process_group("gloo")
    rank, size = data_parallel()

    class Share(IterableDataset):
        at = 0

        def __iter__(self):
            while self.at < 8 + rank:
                self.at += 1
                yield 100 * rank + self.at
            self.at = 0

        def state_dict(self):
            return {"at": self.at, "rank": rank, "more": frozenset([rank])}

        def load_state_dict(self, state):
            assert state["more"] == {rank}
            self.at = state["at"]

    class Noisy:
        def __len__(self):
            return 16

        def __getitem__(self, at):
            return at + torch.rand(()).item()

    def make():
        torch.manual_seed(rank)
        own = fl.range(24).shuffle(seed=0).shard(rank, size, remainder="uneven")
        lanes = fl.lanes(4, lambda part: part(fl.range(30)).shuffle(seed=0).filter(lambda n: n % 3))
        return {
            "filter": fl.Loader(own.filter(lambda n: n % 4 or rank)),
            "lanes": fl.Loader(lanes.shard(rank, size, remainder="uneven")),
            "stream": DataLoader(Share(), None, num_workers=1),
            "sampler": DataLoader(
                Noisy(), None, sampler=DistributedSampler(Noisy()), num_workers=1, generator=torch.Generator()
            ),
        }

    def two_passes(loader):
        return [[float(batch) for batch in full_sync(loader)] for _ in range(2)]

    results = {}
    if sys.argv[1] == "save":
        loaders = make()
        for name, loader in loaders.items():
            batches = full_sync(loader)
            list(islice(batches, 3))
            dcp.save({"data": loader}, checkpoint_id=f"{name}-within")
            torch.save(gather_state(loader), f"{name}-{rank}.pt")
            rest = [float(batch) for batch in batches]
            dcp.save({"data": loader}, checkpoint_id=f"{name}-between")
            later = two_passes(loader)
            results[name] = {"within": [rest, later[0]], "gathered": [rest, later[0]], "between": later}
    else:
        for way in ("within", "gathered", "between"):
            for name, loader in make().items():
                if way == "gathered":
                    loader.load_state_dict(torch.load(f"{name}-0.pt", weights_only=name != "stream"))
                else:
                    dcp.load({"data": loader}, checkpoint_id=f"{name}-{way}")
                results.setdefault(name, {})[way] = two_passes(loader)

        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        assert data_parallel(mesh, "dp") == data_parallel(mesh["dp"]) == data_parallel(mesh.get_group("dp")) == (0, 1)
        assert data_parallel(mesh, "dp", "tp") == data_parallel(mesh["tp"]) == (rank, 2)
    with open(f"{sys.argv[1]}-{rank}.json", "w") as file:
        json.dump(results, file)
    dist.destroy_process_group()
"""


@pytest.mark.timeout(400)
def test_each_uneven_rank_gets_its_own_state_back(tmp_path):
    (script := tmp_path / "job.py").write_text(textwrap.dedent(OWN_STATES))
    results = []
    for action in ("save", "load"):
        run = torchrun(tmp_path, 2, script, action)
        assert run.returncode == 0, run.stderr
        results.append([json.loads((tmp_path / f"{action}-{rank}.json").read_text()) for rank in range(2)])
    assert results[0] == results[1]
    for first, second in zip(*(rank.values() for rank in results[0]), strict=True):
        assert first["within"][0] and first["within"] != second["within"]
        assert list(map(len, first["between"])) == list(map(len, second["between"]))


def test_one_process_is_rank_0_of_1():
    loader = fl.Loader(fl.range(3))
    assert fl.torch.data_parallel() == (0, 1)
    assert fl.torch.gather_state(loader) == loader.state_dict()


def test_ranks_that_read_the_same_data_merge():
    dataset = fl.lanes(2, lambda part: part(fl.range(8)).repeat())
    loaders = [fl.Loader(dataset.shard(rank // 2, 2), workers=0) for rank in range(4)]
    assert [next(iter(loader)) for loader in loaders] == [0, 0, 1, 1]
    resumed = fl.Loader(dataset, workers=0)
    resumed.load_state_dict(fl.merge_states(loader.state_dict() for loader in loaders))
    assert next(iter(resumed)) == 2
    next(iter(loaders[0]))
    with pytest.raises(fl.StateError, match="same step"):
        fl.merge_states(loader.state_dict() for loader in loaders)
