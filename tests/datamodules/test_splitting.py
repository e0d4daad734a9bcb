"""The split as a stored fact, against a plain record of what has happened to each frame."""

import random
from itertools import chain

import pytest

from litloom.datamodules.clips import Span, Split
from litloom.datamodules.fingerprints import short_hash
from litloom.datamodules.splitting import Splitter, warn_of_shared_scenes
from litloom.datamodules.stored_split import StoredSplit, distinctive
from litloom.lit_models import UserError
from litloom.lit_models.core.errors import LitloomWarning

pytestmark = pytest.mark.filterwarnings("ignore:Only .* frames are left")


def prints(*contents):
    return [short_hash(str(content).encode()) for content in contents]


def split_of(takes, stride=1, val_fraction=0.1, test_fraction=None, **earlier):
    """Split takes, each a (name, frames). Return the video frames of each part by name, and the record."""
    fingerprints = {number: prints(name) for number, (name, _) in enumerate(takes)}
    lengths = {number: -(-frames // stride) for number, (_, frames) in enumerate(takes)}
    splitter = Splitter(val_fraction, test_fraction, val_fraction, **earlier)
    split = splitter.split(lengths, fingerprints, 2, stride)
    record = splitter.record(StoredSplit.of(split, fingerprints, stride)).to_record()
    frames = [
        {(takes[span.episode][0], frame) for span in part for frame in range(span.start * stride, span.stop * stride)}
        for part in split
    ]
    return frames, StoredSplit.from_record(record)


@pytest.mark.parametrize("seed", range(200))
def test_nothing_that_trained_is_held_out_later_and_nothing_that_validated_is_tested(seed):
    rng = random.Random(seed)
    names = iter(range(1000))

    def new(count):
        return [(next(names), rng.randrange(8, 60)) for _ in range(count)]

    takes, gone = new(rng.choice([1, 1, 2, 3, 8, 30])), []
    (trained, _, _), vae = split_of(takes, val_fraction=rng.choice([0, 0.05, 0.3]))
    stride, validated, stored = rng.choice([1, 4]), set(), None
    for _ in range(6):
        fractions = {"val_fraction": rng.choice([0, 0.1, 0.1, 0.3]), "test_fraction": rng.choice([None, None, 0, 0.2])}
        earlier = {} if stored is None else {rng.choice(["own", "ancestor"]): stored}
        (train, val, test), stored = split_of(takes, stride, vae=vae, **fractions, **earlier)
        assert not trained & (val | test)
        assert not validated & test
        assert len(train | val | test) == len(train) + len(val) + len(test)
        assert {name for name, _ in train | val | test} == {name for name, _ in takes}
        again, same = split_of(takes, stride, vae=vae, own=stored, **fractions)
        assert (again, same) == ([train, val, test], stored)
        trained |= train
        validated |= val

        rng.shuffle(takes)
        kept = rng.randint(max(1, len(takes) - 3), len(takes))
        returning = gone if rng.random() < 0.3 else []
        takes, gone = takes[:kept] + returning + new(rng.choice([0, 0, 1, 5])), takes[kept:]


def test_a_scene_stays_in_one_part_as_its_episodes_grow():
    rng = random.Random(0)
    for _ in range(200):
        scenes = {0: "a", 1: "b", 2: "c"}
        stored = None
        parts_of_scenes = {}
        for _ in range(4):
            for _ in range(rng.randrange(8)):
                scenes[len(scenes)] = rng.choice("abcdefghij")
            lengths = {episode: 8 + episode for episode in scenes}
            fingerprints = {episode: prints(episode) for episode in scenes}
            splitter = Splitter(0.1, 0.1, 0.1, own=stored)
            split = splitter.split(lengths, fingerprints, 2, scenes=scenes)
            stored = splitter.record(StoredSplit.of(split, fingerprints))
            assert all(split)
            assert sorted(chain(*split)) == [Span(episode, 0, length) for episode, length in lengths.items()]
            for part, spans in split._asdict().items():
                assert all(parts_of_scenes.setdefault(scenes[span.episode], part) == part for span in spans)


def split_scenes(scenes, test_fraction=0.1, **earlier):
    lengths = dict.fromkeys(range(len(scenes)), 40)
    fingerprints = {episode: prints(episode) for episode in lengths}
    splitter = Splitter(0.1, test_fraction, 0.1, **earlier)
    split = splitter.split(lengths, fingerprints, 2, scenes=dict(enumerate(scenes)))
    return split, splitter.record(StoredSplit.of(split, fingerprints))


def test_too_few_scenes_are_split_by_episodes_which_keep_their_parts_when_more_come():
    split, stored = split_scenes("aaaaabbbbb")
    assert split == split_scenes([None] * 10)[0]
    with pytest.warns(LitloomWarning, match="show a scene that trains"):
        warn_of_shared_scenes(split, dict(enumerate("aaaaabbbbb")))
    for earlier in "own", "ancestor", "vae":
        grown, _ = split_scenes("aaaaabbbbbcc", **{earlier: stored})
        assert (grown.val, grown.test) == (split.val, split.test)


def test_a_split_of_scenes_is_the_same_on_resuming_and_after_a_vae():
    rng = random.Random(0)
    for _ in range(300):
        scenes = rng.choices("abcde", k=rng.randint(1, 8))
        test_fraction = rng.choice([0.1, 0.5, 0.7])
        split, stored = split_scenes(scenes, test_fraction)
        assert split.val
        assert split_scenes(scenes, test_fraction, own=stored)[0] == split
        if test_fraction == 0.1:
            assert split_scenes(scenes, test_fraction, vae=stored)[0] == split


def test_scenes_of_many_clips_are_tested_on_as_often_as_those_of_one():
    scenes = [f"large {clip // 9}" for clip in range(2700)] + [f"small {clip}" for clip in range(300)]
    random.Random(0).shuffle(scenes)
    split, _ = split_scenes(scenes)
    assert len(split.test) == pytest.approx(300, rel=0.3)


def named(part):
    return sorted({name for name, _ in part})


def test_a_run_keeps_its_validation_and_tests_on_more_as_the_data_grows():
    takes = [(name, 9) for name in range(110)]
    (_, val, test), stored = split_of(takes[:100], val_fraction=0.05, test_fraction=0.1)
    (train, later_val, later_test), _ = split_of(takes, val_fraction=0.05, test_fraction=0.1, own=stored)
    assert (named(val), named(test)) == ([9, 27, 45, 63, 81], list(range(90, 100)))
    assert (later_val, named(later_test)) == (val, [*range(90, 100), 109])
    assert set(named(train)) >= set(range(100, 109))


def test_a_world_model_holds_out_what_its_vae_did():
    takes = [(name, 9) for name in range(40)]
    (_, *held_out), vae = split_of(takes)
    (_, *ours), _ = split_of(takes[::-1], vae=vae)
    assert ours == held_out


def test_copies_of_an_episode_stay_in_one_part():
    (train, val, test), _ = split_of([(name, 9) for name in (0, 1, 2, 3, 0, 3)])
    assert (named(train), named(val), named(test)) == ([0, 2], [1], [3])


def test_a_fingerprint_that_different_episodes_share_identifies_none():
    found = distinctive({0: prints("a", "dead camera"), 1: prints("b", "dead camera"), 2: prints("c", "x")})
    assert found == {0: prints("a"), 1: prints("b"), 2: prints("c", "x")}
    assert distinctive({0: prints("a", "x"), 1: prints("a", "x")})[1] == prints("a", "x")


def test_any_one_fingerprint_recognises_an_episode():
    stored = StoredSplit.of(Split([Span(0, 0, 9)], [], []), {0: prints("frames", "actions")})
    assert stored.part_of(prints("frames encoded again", "actions")) == "train"
    assert stored.part_of(prints("others", "other actions")) is None


def test_a_raised_fraction_that_can_change_nothing_is_refused_on_the_command_line():
    takes = [(name, 9) for name in range(10)]
    parts, stored = split_of(takes)
    assert split_of(takes, test_fraction=0.5, own=stored)[0] == parts
    with pytest.raises(UserError, match=r"test_fraction 0\.5 cannot take effect"):
        split_of(takes, test_fraction=0.5, own=stored, strict=True)
