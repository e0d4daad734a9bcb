"""A cache follows its source, and nothing trains or scores on one that has fallen behind."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from litloom.datamodules import LatentDataModule
from litloom.datamodules.encoding.cache import Cache
from litloom.lit_models import UserError
from support.data import edit_info, encode_video, lerobot, marked_frame, write_lines
from support.running import litloom
from support.takes import CACHE, cache_takes, cached_files, follow_advice, record_takes, takes_in
from support.wan import WORDS, umt5

FIT = "fit", "--config", "world/tiny", "--data.path", "cache", "--trainer.default_root_dir", "run"
FIT += "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0


def refusal(**arguments):
    with pytest.raises(UserError, match="out of date") as caught:
        LatentDataModule("cache", **arguments).setup()
    return str(caught.value)


def all_takes():
    return takes_in(LatentDataModule("cache", val_fraction=0, batch_size=16).train_dataloader())


def video(episode):
    return next(Path("set").glob(f"videos/*/*/episode_{episode:06d}.mp4"))


def test_fit_and_test_refuse_a_changed_source_and_name_the_command_that_mends_it(refused):
    cache_takes(range(4))
    assert litloom(*FIT) == 0
    record_takes([0, 9, 2, 3])
    assert "1 episode(s) have changed" in refused(*FIT, "--ckpt_path", "last")
    follow_advice(refused("test", "--ckpt_path", "run/checkpoints/last.ckpt"))
    assert all_takes() == {0, 9, 2, 3}


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_choice_of_episodes_follows_them_to_their_new_numbers(version):
    record_takes(range(8), version)
    assert litloom(*CACHE, "--vae", "pooling", "--episodes", "0-3,5-7") == 0
    record_takes([0, 2, 3, 4, 5, 6, 7], version)
    follow_advice(refusal())
    assert all_takes() == {0, 2, 3, 5, 6, 7}


def test_the_advice_leaves_out_what_cannot_be_read():
    cache_takes(range(4))
    video(1).write_bytes(b"damaged")
    message = refusal()
    assert "Episode 1: " in message
    follow_advice(message)
    assert all_takes() == {0, 2, 3}


@pytest.mark.parametrize("renamed", ["camera", "column"])
def test_a_source_without_the_cached_camera_or_column_is_not_taken_to_be_out_of_reach(renamed, refused):
    cache_takes(range(3))
    if renamed == "camera":
        shutil.rmtree("set")
        lerobot("set", cameras=("front",))
    else:
        info = Path("set/meta/info.json")
        info.write_text(info.read_text().replace('"action"', '"actions"'))
        for path in Path("set").glob("data/*/*.parquet"):
            pq.write_table(pq.read_table(path).rename_columns({"action": "actions"}), path)
    assert "out of date" in refused("verify", "cache")
    follow_advice(refusal())
    assert litloom("verify", "cache-new") == 0


def test_deleted_episodes_leave_and_renumbered_ones_are_not_encoded_again():
    cache_takes(range(8))
    before = cached_files()
    record_takes([2, 3, 6, 7])  # Each keeps its task, which alternates.
    message = refusal()
    assert "4 episode(s) were deleted (4-7)" in message
    follow_advice(message)
    assert list(dict(sorted(cached_files().items())).values()) == [
        before[f"episode_00000{n}.npy"] for n in (2, 3, 6, 7)
    ]
    assert all_takes() == {2, 3, 6, 7}
    assert len(list(Path("cache").glob("*/*"))) == 8
    assert litloom("verify", "cache") == 0


def test_new_episodes_are_missed_only_by_a_cache_of_all(refused):
    cache_takes(range(3))
    record_takes(range(5))
    assert "episode 4" in refused("verify", "cache")
    LatentDataModule("cache", episodes="0-2").setup()
    message = refusal()
    assert "2 episode(s) are new (3-4)" in message
    follow_advice(message)
    assert all_takes() == set(range(5))
    assert litloom(*CACHE, "--episodes", "0-4") == 0
    record_takes(range(6))
    assert all_takes() == set(range(5))


def test_a_changed_episode_is_redone_although_the_job_asks_for_others():
    cache_takes(range(4))
    record_takes([0, 1, 2, 9])
    assert litloom(*CACHE, "--episodes", 0) == 0
    assert all_takes() == {0, 1, 2, 9}


def test_an_episode_that_has_gone_bad_leaves_once_the_user_leaves_it_out(refused):
    cache_takes(range(4))
    encode_video(video(1), [marked_frame(1, 0)] * 3)
    assert "1 episode(s) can no longer be read, and are left out below (1)" in refusal()
    assert "leave them out with --episodes 0,2-3" in refused(*CACHE)
    assert len(cached_files()) == 4
    assert litloom(*CACHE, "--episodes", "0,2-3") == 0
    assert all_takes() == {0, 2, 3}


def test_a_corrected_frame_rate_reaches_the_cache(refused):
    cache_takes(range(3))
    edit_info("set", fps=15)
    assert "its data set has 15" in refused("verify", "cache")
    assert "It has 30 frames a second, and the data set has 15" in refusal()
    follow_advice(refusal())
    assert (Cache("cache").origin().fps, all_takes()) == (15, {0, 1, 2})


def test_an_unfinished_cache_is_refused():
    record_takes(range(4))
    assert litloom(*CACHE, "--vae", "pooling", "--num-shards", 2) == 0
    follow_advice(refusal())
    assert all_takes() == set(range(4))


def test_a_file_replaced_by_one_of_its_size_and_time_is_noticed():
    cache_takes(range(3))
    paths = video(0), video(1)
    size = max(path.stat().st_size for path in paths) + 8
    for path in paths:
        padding = size - path.stat().st_size
        with path.open("ab") as file:
            file.write(padding.to_bytes(4) + b"free" + bytes(padding - 8))
        os.utime(path, ns=(0, 0))
    assert all_takes() == {0, 1, 2}
    shutil.copy2(*paths)
    assert "have changed, or were read wrongly by an earlier version (1)" in refusal()


def test_a_copied_source_is_compared_by_content_once_and_one_out_of_reach_is_not_needed(monkeypatch):
    cache_takes(range(3))
    record_takes(range(3))
    assert all_takes() == {0, 1, 2}
    monkeypatch.setattr("litloom.datamodules.encoding.records.episode_digest", None)
    assert all_takes() == {0, 1, 2}
    shutil.rmtree("set")
    assert all_takes() == {0, 1, 2}


def test_a_record_of_an_earlier_version_is_not_trusted_on_its_stamp():
    cache_takes(range(3))
    cache = Cache("cache")
    record = {key: value for key, value in cache.record(1).items() if key not in ("reader", "fingerprints")}
    cache.write_controls(1, cache.controls(1), record | {"looked_up": True, "digest": "of other frames"})
    follow_advice(refusal())
    assert all_takes() == {0, 1, 2}


def test_the_record_is_the_zip_comment():
    cache_takes(range(1))
    with zipfile.ZipFile("cache/controls/episode_000000.npz") as archive:
        assert Cache("cache").record(0) == json.loads(archive.comment) != {}


@pytest.mark.parametrize(("task", "is_wrong"), [("pick ñ", True), ("pick", False)])
def test_text_that_the_first_release_tokenised_wrongly_is_embedded_again(task, is_wrong):
    words = [*WORDS[:4], "▁", "<0xC3>", "<0xB1>"]
    rules = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=2, byte_fallback=True))
    rules.pre_tokenizer = pre_tokenizers.Metaspace()
    Path("tokenizer").mkdir()
    rules.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    rules.save("tokenizer/tokenizer.json")
    Path("tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "pad_token": "<pad>"}')
    umt5().save_pretrained("encoder")
    cache_takes(range(3))
    write_lines(Path("set/meta/tasks.jsonl"), [{"task_index": n, "task": task} for n in range(3)])
    assert litloom(*CACHE[:2], "text", *CACHE[3:7], "--text-encoder", "encoder", "--tokenizer", "tokenizer") == 0
    path = Path("cache/text_cache.npz")
    with zipfile.ZipFile(path) as archive:
        comment = archive.comment
    np.savez(path, **{key: rows for key, rows in np.load(path).items() if key != "texts"})
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = comment
    if is_wrong:
        follow_advice(refusal())
    assert ("texts" in np.load(path), all_takes()) == (is_wrong, {0, 1, 2})

    write_lines(Path("set/meta/tasks.jsonl"), [{"task_index": n, "task": "pick pick"} for n in range(3)])
    follow_advice(refusal())
    assert litloom("verify", "cache") == 0
