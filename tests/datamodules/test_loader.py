import multiprocessing
from itertools import chain, islice, repeat

import numpy as np
import pytest
import torch

from litloom.datamodules.clips import Span, Windows, split
from litloom.datamodules.loader import EvaluationLoader, ResumableLoader, SampleKey
from litloom.datamodules.splitting import Splitter
from litloom.lit_models import UserError


class Echo:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, keys):
        return {"keys": torch.tensor([[key.item, key.draw or 0] for key in keys])}


def take(loader, batches):
    return torch.stack([batch["keys"] for batch in islice(chain.from_iterable(repeat(loader)), batches)])


@pytest.mark.parametrize("seed", range(20))
def test_any_ranks_deal_the_same_stream_and_resume_anywhere(seed):
    size, batch, world, length, stop = np.random.default_rng(seed).integers(1, [20, 5, 5, 6, 12]).tolist()
    data = Echo(size)
    stream = take(ResumableLoader(data, batch * world, length, seed, 0, 1, 0), 40)
    ranks = [ResumableLoader(data, batch, length, seed, rank, world, 0) for rank in range(world)]
    assert torch.equal(torch.cat([take(loader, stop) for loader in ranks], dim=1), stream[:stop])
    resumed = ResumableLoader(data, 1, length, seed + 1, 0, 1, 0)
    resumed.load_state_dict(ranks[-1].state_dict())
    assert torch.equal(take(resumed, 25)[:, 0], stream[stop:].flatten(0, 1)[:25])
    for sweep in stream.flatten(0, 1)[: 2 * size, 0].split(size):
        assert sorted(sweep.tolist()) == list(range(size))


@pytest.mark.parametrize(("size", "batch", "world"), [(1, 4, 3), (7, 2, 2), (8, 2, 2), (5, 64, 1), (10, 3, 4)])
def test_evaluation_counts_each_item_once_in_equally_many_batches(size, batch, world):
    ranks = [list(EvaluationLoader(Echo(size), batch, rank, world, 0)) for rank in range(world)]
    assert len({len(batches) for batches in ranks}) == 1
    counted = torch.cat([batch["keys"][~batch["filler"], 0] for batches in ranks for batch in batches])
    assert sorted(counted.tolist()) == list(range(size))


def test_a_workers_error_keeps_its_plain_message():
    class Broken(Echo):
        def __getitem__(self, keys):
            raise UserError("a.mp4 is damaged.")

    with pytest.raises(UserError, match=r"^a\.mp4 is damaged\.$"):
        take(ResumableLoader(Broken(3), 1, 1, 0, 0, 1, num_workers=1), 1)


def test_a_loaders_workers_end_as_soon_as_it_is_dropped():
    others = set(multiprocessing.active_children())
    loader = ResumableLoader(Echo(3), 1, 2, 0, 0, 1, num_workers=1)
    assert len(list(loader)) == 2
    (worker,) = set(multiprocessing.active_children()) - others
    del loader
    assert not worker.is_alive()


def test_whole_episodes_are_held_out_or_the_last_tenth_of_one():
    train, held_out = split(dict.fromkeys((4, 0, 2, 1, 3), 50), 0.1, 9)
    assert ([span.episode for span in train], held_out) == ([0, 1, 2, 3], [Span(4, 0, 50)])
    assert split({2: 400}, 0.1, 9) == ([Span(2, 0, 360)], [Span(2, 360, 400)])
    assert split({2: 30}, 0.1, 9) == ([Span(2, 0, 21)], [Span(2, 21, 30)])
    with pytest.warns(UserWarning, match="no validation"):
        assert Splitter(0.1, None, 0.1).split({2: 12}, {2: ["two"]}, 9) == ([Span(2, 0, 12)], [], [])


def test_windows_stay_inside_their_spans_and_reach_every_frame():
    windows = Windows([Span(0, 3, 13), Span(1, 0, 2)], 4)
    assert [windows[SampleKey(item, None)][:3] for item in range(len(windows))] == [
        (0, 3, 7),
        (0, 7, 11),
        (0, 9, 13),
        (1, 0, 2),
    ]
    assert {windows[SampleKey(1, draw)].start for draw in range(50)} == set(range(3, 10))
