import json

from helpers import start_script

SCRIPT = """
    import json, logging, os
    import torch.distributed as dist
    from torch.utils.data import IterableDataset
    import feedline as fl

    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    count = 3 + 2 * rank

    class Share(IterableDataset):
        def __iter__(self):
            return iter(range(count))

    makers = [
        lambda: fl.Loader(fl.range(9).filter(lambda x: x < count)),
        lambda: fl.torch.DataLoader(range(count), None),
        lambda: fl.torch.DataLoader(Share(), None, num_workers=1, persistent_workers=True),
    ]
    for make in makers:
        loader, passes, states = make(), [], []
        for batch in fl.torch.full_sync(loader):
            in_the_loop = loader.state_dict()
        for state in (None, in_the_loop, loader.state_dict()):
            if state:
                (loader := make()).load_state_dict(state)
            passes.append([list(fl.torch.full_sync(loader)), loader.epoch])
        print(json.dumps(passes), flush=True)
    dist.destroy_process_group()
"""


def test_uneven_ranks_stop_together_and_resume_together(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        ranks.append(start_script(tmp_path, SCRIPT, name=f"rank{rank}.py"))
    outputs = [process.communicate(timeout=90) for process in ranks]
    for out, err in outputs:
        assert list(map(json.loads, out.splitlines())) == [[[[0, 1, 2], 2]] * 3] * 3, err
    assert ["drops the rest" in err for _, err in outputs] == [False, True]
