import pytest
import torch

from litloom.lit_models.core.io.checkpoint import read_torch_file
from litloom.lit_models.core.io.shard_files import INDEX, ShardedOnDisk, read_folder


def test_any_optimiser_goes_on_from_joined_shards_as_from_whole_tensors():
    def train(state, steps):
        weight = torch.nn.Parameter(torch.ones(4))
        optimizer = torch.optim.Adam([weight])
        if state is not None:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})
        for _ in range(steps):
            weight.grad = torch.arange(4.0)
            optimizer.step()
        return optimizer.state[weight]

    joined = {
        key: ShardedOnDisk(list(value.split([3, 1]))) if value.ndim else value for key, value in train(None, 1).items()
    }
    torch.testing.assert_close(train(joined, 2), train(None, 3))
    with pytest.raises(RuntimeError, match="Clone it"):
        joined["exp_avg"].add_(1)
    torch.save(joined, "again.pt")
    assert type(torch.load("again.pt", weights_only=True)["exp_avg"]) is torch.Tensor


def test_a_reader_follows_a_save_that_overtakes_it(tmp_path):
    def save(name, value):
        torch.save([torch.full((2,), value)], tmp_path / name)
        torch.save({"weight": torch.empty(0, device="meta"), "shards": [name]}, tmp_path / INDEX)

    def read(path):
        if path.name == "old-rank-0.pt":
            path.unlink()
            save("new-rank-0.pt", 2)
        return read_torch_file(path)

    save("old-rank-0.pt", 1)
    assert read_folder(tmp_path, read)["weight"].tolist() == [2, 2]
