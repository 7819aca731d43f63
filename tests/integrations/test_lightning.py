"""Each job runs twice, in two processes. Steps are compared as [epoch, batch index, global step, samples]."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import epochs, run_script

import feedline as fl

pytestmark = pytest.mark.timeout(400)

JOB = Path(__file__).with_name("lightning_job.py")


def run(folder, suite, ranks=1, **variables):
    """For each rank, the results of the straight runs and those of the resumed ones."""
    folder.mkdir()
    for phase in ("first", "again"):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        with ExitStack() as stack:
            jobs = []
            for rank in range(ranks):
                env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
                if ranks > 1:
                    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
                    env |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                jobs.append(stack.enter_context(subprocess.Popen([sys.executable, JOB, folder, phase, suite], env=env)))
                stack.callback(jobs[-1].kill)
            assert [job.wait(180) for job in jobs] == [0] * ranks
    return [
        [json.loads((folder / f"{p}-{rank}.json").read_text()) for p in ("first", "again")] for rank in range(ranks)
    ]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def alone(root):
    return run(root / "alone", "alone")[0]


@pytest.fixture(scope="module")
def ranks(root):
    return run(root / "ranks", "ranks", 2)


def differences(straight, resumed):
    """A checkpoint's name ends with the number of batches before it."""
    assert all(len(resumed[name]) >= 4 for name in straight)
    return {
        f"{name}: {moment}": (steps, expected)
        for name, whole in straight.items()
        for moment, steps in resumed[name].items()
        if steps != (expected := whole[int(moment.rpartition("-")[2]) :])
    }


def flat(lists):
    return [member for each in lists for member in each]


def samples(steps):
    return [step[-1] for step in steps]


def test_every_checkpoint_resumes_exactly(alone):
    assert differences(*alone) == {}


def test_straight_runs_give_what_the_loader_gives_by_itself(alone):
    numbers = fl.range(8).shuffle(seed=1)
    sized = flat(epochs(numbers.batch(2), 3))
    for name in ("plain", "validation", "accumulation", "steps", "reload", "reload every other"):
        assert samples(alone[0][f"loader, {name}"]) == sized, name
    stream = flat(epochs(fl.range(9).shuffle(seed=1).filter(bool).batch(2), 3))
    for name in ("validation", "steps", "high limit", "reload", "kept"):
        assert samples(alone[0][f"stream, {name}"]) == stream, name
    endless = epochs(numbers.repeat().take(24).batch(2), 1)[0]
    assert samples(alone[0]["endless"]) == endless
    assert samples(alone[0]["endless, limit"]) == endless[:9]


def test_the_drop_in_gives_what_torch_gives_and_torch_is_left_alone(alone):
    with_callback, without = alone[1]["stock"]
    assert with_callback == without == alone[0]["drop-in, plain"]


def test_a_checkpoint_is_still_good_without_the_callback(alone):
    assert alone[1]["no callback"] == alone[0]["loader, plain"][2:]


def test_another_batch_size_needs_an_epochs_end(alone):
    error, steps = alone[1]["larger batches"]
    assert "resume from an epoch's end" in error
    assert flat(samples(steps)) == flat(samples(alone[0]["loader, plain"][4:]))


def test_other_data_is_refused(alone):
    assert "another pipeline" in alone[1]["other data"]


def test_two_ranks_resume_exactly_under_the_trainer_and_fabric(ranks):
    assert [differences(*rank) for rank in ranks] == [{}, {}]
    zero, one = (samples(rank[0]["rebuilt"]) for rank in ranks)
    assert sorted(flat(zero[:4] + one[:4])) == list(range(16))
    assert zero[:4] != zero[4:8]


def test_rank_zeros_own_state_is_an_error_on_another_rank(ranks):
    for name in ("rank 0's lanes", "rank 0's iterable"):
        assert ranks[0][1][name] is None
        assert "rank 0" in ranks[1][1][name]


def test_pytorch_lightning_resumes_and_so_does_another_world_size(root, ranks):
    [(straight, resumed)] = run(root / "one", "one", LIGHTNING="pytorch_lightning")
    assert differences(straight, resumed) == {}
    zero, one = (samples(rank[0]["sharded"])[2:] for rank in ranks)
    joined = [[a[0], b[0], a[1], b[1]] for a, b in zip(zero, one, strict=True)]
    assert samples(resumed["fewer ranks"]["sharded"]) == joined
    zero, one = (flat(samples(rank[0]["lanes"])[2:4]) for rank in ranks)
    assert flat(samples(resumed["fewer ranks"]["lanes"])) == [n for pair in zip(zero, one, strict=True) for n in pair]


def test_a_missing_lightning_names_the_extra(tmp_path):
    source = """
        import sys
        sys.modules["lightning"] = None
        try:
            import feedline.integrations.lightning
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "feedline[lightning]" in run_script(tmp_path, source)
