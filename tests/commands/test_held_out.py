"""An episode that trained a checkpoint, its VAE or an ancestor is never held out, whatever becomes of the data set."""

import shutil
from pathlib import Path

import pytest

from litloom.callbacks import Checkpointer
from litloom.datamodules import LatentDataModule, VideoDataModule
from litloom.datamodules.stored_split import distinctive
from litloom.datamodules.world.earlier_splits import model_split
from litloom.datamodules.world.store import CachedLatents
from litloom.lit_models import Simulator, UserError, VideoVAE, WorldModel
from litloom.lit_models.world.inference.pictures import to_uint8
from support.data import encode_video, lerobot, marked_frame, read_mark
from support.hand import hand_actions, hand_frame
from support.running import checkpoint, litloom, plain_trainer
from support.takes import CACHE, cache_takes, record_takes, takes_in
from support.world import footage_of

RELEASED = Path(__file__).parents[1] / "released/v1_0.2/robot"
LAST = "run/checkpoints/last.ckpt"
SHORT = "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0


def fit(folder, *flags):
    return "fit", "--config", "world/tiny", "--data.path", "cache", "--trainer.default_root_dir", folder, *SHORT, *flags


def parts(model, **arguments):
    """The takes that the model would train, validate and test on."""
    data = LatentDataModule("cache", batch_size=32, **arguments)
    data.module = model
    return [takes_in(loader) for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())]


@pytest.mark.parametrize("version", [pytest.param("v2.1", marks=pytest.mark.slow), "v3.0"])
def test_the_split_survives_growth_deletion_and_renumbering(version, capsys):
    """In v3.0 the takes that share a file are encoded anew, so only their actions recognise them."""
    cache_takes(range(10), version)
    assert litloom(*fit("run")) == 0
    assert parts(WorldModel.from_pretrained(LAST)) == [{0, 1, 2, 3, 5, 6, 7, 8}, {4}, {9}]
    cache_takes([20, 9, 4, 21, 8, 7, 6, 5, 3], version)
    assert parts(WorldModel.from_pretrained(LAST))[1:] == parts(WorldModel(init_from=LAST))[1:] == [{4}, {9}]
    assert footage_of(LAST).default_episode() == 1
    assert litloom("export", "--ckpt", LAST, "--out", "export", "--footage") == 0
    assert [start.actions[0, 0] for start in Simulator.from_pretrained("export").starts[:2]] == [9, 4]

    capsys.readouterr()
    assert litloom(*fit("child", "--model.init_from", "export")) == 0
    assert "validates on 1 episode(s) (2); tests on 1 episode(s) (1)" in capsys.readouterr().out
    cache_takes([22, 0, 1, 2, 20, 21], version)  # The grandparent alone trained on 0 to 2.
    grandchild = WorldModel(init_from="child/checkpoints/last.ckpt")
    assert parts(grandchild, val_fraction=0.3, test_fraction=0)[1] == {22}


def test_trimmed_episodes_keep_their_parts(capsys):
    def cache(takes, first):
        shutil.rmtree("set", ignore_errors=True)
        lerobot(
            "set",
            lengths=[30 - first] * len(takes),
            picture=lambda episode, frame, camera: hand_frame(takes[episode], first + frame),
            acts=lambda episode, length: hand_actions(takes[episode], 30)[first:],
        )
        assert litloom(*CACHE, "--vae", "pooling") == 0

    cache(range(10), 0)
    assert litloom(*fit("run")) == 0
    cache([9, 4, 0, 1, 2, 3], 3)
    capsys.readouterr()
    assert litloom(*fit("child", "--model.init_from", LAST)) == 0
    assert "validates on 1 episode(s) (1); tests on 1 episode(s) (0)" in capsys.readouterr().out


@pytest.mark.parametrize("has_cache", [True, False])
def test_an_export_of_a_released_run_keeps_its_split(has_cache):
    shutil.copytree(RELEASED / "demo/cache", "data/cache")
    vae = RELEASED / "demo/vae/checkpoints/last.ckpt"
    flags = ("--cache", "data/cache") if has_cache else ()
    assert (
        litloom("export", "--ckpt", RELEASED / "demo/world/checkpoints/last.ckpt", "--vae", vae, *flags, "--out", "new")
        == 0
    )
    record = WorldModel.from_pretrained("new").episode_history.own
    assert ("arguments" not in record) == has_cache
    store = CachedLatents(Path("data/cache"), 4)
    stored = model_split(record, store, own_run=False)
    found = [stored.part_of(own) for own in distinctive(store.fingerprints(store.episodes)).values()]
    assert found == ["train", "train", "val", "train", "train", "test"]


def test_a_plain_trainer_takes_the_split_from_the_checkpoint_that_it_resumes():
    def fit_to(steps, resume):
        data = LatentDataModule("cache", batch_size=16)
        trainer = plain_trainer(callbacks=[Checkpointer()], enable_checkpointing=True, max_steps=steps)
        trainer.fit(WorldModel(sampling_steps=1, val_rollout_clips=0), data, ckpt_path=resume)
        return takes_in(trainer.train_dataloader), takes_in(trainer.val_dataloaders)

    cache_takes(range(5))
    assert fit_to(1, None) == ({0, 1, 3}, {2})
    cache_takes([4, 2, 3, 1, 0, 5])
    with pytest.warns(match="1 episode.* new or changed since the checkpoint|their order changes"):
        assert fit_to(2, "checkpoints/last.ckpt") == ({0, 1, 3, 5}, {2})
    assert checkpoint(".")["litloom"]["origin"]["held_out"] == [0, 1]


def test_a_world_model_holds_out_nothing_that_its_vae_trained_on(refused):
    record_takes(range(6))
    vae = "fit", "--config", "video_vae/tiny", "--data.path", "set", "--trainer.default_root_dir", "vae", *SHORT
    assert litloom(*vae, "--data.episodes", "2-5", "--data.val_fraction", 0, "--data.height", 16) == 0
    assert litloom(*CACHE, "--vae", "vae/checkpoints/last.ckpt") == 0
    shutil.rmtree("vae")
    assert parts(WorldModel()) == [{2, 3, 4, 5}, {0}, {1}]
    assert litloom(*fit("run", "--data.episodes", "1-5")) == 0
    assert "Nothing is left to validate on" in refused("validate", "--ckpt_path", LAST)


def test_test_scores_no_episode_that_trained_or_validated_unless_asked(refused, capsys):
    cache_takes(range(5))
    assert litloom(*fit("run", "--model.perceptual", "none")) == 0
    test = "test", "--ckpt_path", LAST
    assert "Nothing is left to test on" in refused(*test, "--data.episodes", "0-3")
    assert "val_fraction 0.5 cannot take effect" in refused(*test, "--data.val_fraction", 0.5)
    assert litloom(*test, "--data.episodes", 4) == 0
    assert "optimistic" not in capsys.readouterr().err
    assert litloom(*test, "--data.test_fraction", 0) == 0
    assert "They chose best.ckpt, so the scores are optimistic" in capsys.readouterr().err


def videos_in(loader):
    return {read_mark(to_uint8(clip[:, 0]))[0] for batch in loader for clip in batch["video"]}


def test_a_vae_knows_its_files_under_any_name():
    def data(path=None, **arguments):
        module = VideoDataModule(path, clip_frames=5, height=32, width=48, batch_size=8, **arguments)
        module.module = vae
        return module

    for take in range(5):
        encode_video(f"set/{take}.mp4", [marked_frame(take, frame) for frame in range(5)])
    vae = VideoVAE(disc_weight=0)
    plain_trainer(max_steps=1, limit_val_batches=0).fit(vae, data("set"))
    for take in range(5):
        Path(f"set/{take}.mp4").rename(f"set/renamed {9 - take}.mp4")
    renamed = data("set")
    loaders = renamed.train_dataloader(), renamed.val_dataloader(), renamed.test_dataloader()
    assert [videos_in(loader) for loader in loaders] == [{0, 1, 3}, {2}, {4}]

    encode_video("set/new.mp4", [marked_frame(5, frame) for frame in range(5)])
    given = data(test_path="set")
    with pytest.warns(match="Left out 4 file"):
        given.setup("test")
    assert videos_in(given.test_dataloader()) == {4, 5}
    with pytest.warns(match="Left out 1 file"), pytest.raises(UserError, match="Nothing is left to validate on"):
        data(val_path="set/renamed 9.mp4").setup("validate")


def test_a_released_run_keeps_its_split_when_its_cache_is_renumbered():
    shutil.copytree(RELEASED / "demo/cache", "cache")
    shutil.copytree(RELEASED / "set", "set")
    vae = "--vae", RELEASED / "demo/vae/checkpoints/last.ckpt"
    command = *CACHE[:7], "--height", 24, "--width", 32, *vae
    assert litloom(*command) == 0
    takes = [5, 2, 4, 3, 1]
    shutil.rmtree("set")
    lerobot(
        "set",
        lengths=[25] * 5,
        picture=lambda episode, frame, _: hand_frame(takes[episode], frame),
        acts=lambda episode, length: hand_actions(takes[episode], length),
    )
    assert litloom(*command) == 0
    data = LatentDataModule("cache", frame_stride=4, val_fraction=0.05)
    data.module = WorldModel.from_pretrained(RELEASED / "demo/world/checkpoints/last.ckpt")
    data.setup()
    assert (data.summary.origin.held_out, data.summary.origin.trained_on) == ([0, 1], [2, 3, 4])
