"""What the real W&B client, offline, receives."""

import json
import shutil
from pathlib import Path

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from support.faults import using
from support.pipelines import PIPELINES, STEPS
from support.running import history, in_processes, offline_main

OFFLINE = "--config", "wandb", "--trainer.logger.offline", "true", "--ckpt_path", "last"


def records(path):
    """The client's log is LevelDB's format: fragments with headers of 7 bytes, in blocks of 32 kB."""
    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (room := -place % 32768) < 7:
            place += room
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pieces, place = pieces + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def received(folder):
    """For each start of the client, its run, its config and its rows."""
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        found = list(records(path))
        config = values(item for record in found for item in record.config.update)
        rows = [values(record.history.item) for record in found if record.HasField("history")]
        yield next(record.run for record in found if record.HasField("run")), config, rows


@pytest.mark.parametrize("trained", [pytest.param(p, id=p.name, marks=pytest.mark.slow) for p in PIPELINES])
def test_two_ranks_report_once_and_a_resumed_run_keeps_its_id_even_after_a_move(trained):
    flags = *OFFLINE, *trained.on(2)
    assert (
        in_processes(2, *trained.fit("first", *flags, *using("Terminate", batch=5)), target=offline_main) == [143] * 2
    )
    shutil.move("first", "moved")
    assert in_processes(2, *trained.fit("moved", *flags), target=offline_main) == [0, 0]
    (before, config, early), (after, _, late) = received("moved")
    assert (before.project, before.display_name, before.run_id) == ("litloom", "first", after.run_id)
    assert config["trainer"]["max_steps"] == STEPS
    assert config["lr"] == config["model"]["init_args"]["lr"]
    for key in (trained.loss, f"val/{trained.score}"):
        sent = [(row["trainer/global_step"], row[key]) for row in early + late if key in row]
        assert sent == [(row["step"], pytest.approx(row[key], rel=1e-5)) for row in history("moved") if key in row]
    videos = [row["trainer/global_step"] for row in early + late if any(key.startswith("val/video") for key in row)]
    assert videos == ([4, 8] if trained.name in ("video_vae", "world", "distill") else [])


def test_a_folder_that_is_used_afresh_is_a_new_run_with_its_videos(demo):
    ids = []
    for _ in range(2):
        shutil.rmtree("run", ignore_errors=True)
        flags = *OFFLINE, "--data.path", demo / "cache", "--trainer.max_steps", 1
        assert in_processes(1, *PIPELINES[1].fit("run", *flags), target=offline_main) == [0]
        ((run, _, rows),) = received("run")
        ids.append(run.run_id)
    assert ids[0] != ids[1]
    assert rows[0]["loss"] == pytest.approx(history("run")[0]["loss"])
    assert len(list(Path("run/wandb").glob("offline-run-*/files/media/videos/**/*.mp4"))) == 1
