"""Sizing the demo to a number of minutes, and to a height and a width."""

import json
import math
import time
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import Timer

from litloom.callbacks.run_folder import CONFIG_KEY
from litloom.commands.demo import budget as budgets
from litloom.commands.demo.budget import Budget, default_minutes
from litloom.commands.demo.recipes import FitArguments
from litloom.commands.demo.sizes import SizeChoice
from litloom.lit_models import Simulator
from litloom.lit_models.core.errors import LitloomWarning
from support.hand import hand_robot
from support.running import checkpoint, litloom

SIZES = [FitArguments(model={"width": width}) for width in (1, 2, 4)]


@pytest.fixture
def plan(monkeypatch):
    """Size a run on a made-up clock. When it is timed, an update takes 0.1 s for each unit of width.

    In training it takes `slowdown` times as long. The later stages take 50 s.
    """
    clock = [0.0]
    monkeypatch.setattr(budgets.time, "monotonic", lambda: clock[0])

    def time_update(arguments):
        clock[0] += 10
        return 0.1 * arguments.model["width"]

    def run(minutes, most_updates=None, slowdown=1):
        budget = Budget(minutes, 0.0, most_updates)
        last_part = first_part = budget.first_part(SIZES, time_update, 30, 200)
        width = first_part.model["width"]
        seconds = 0.1 * width * slowdown
        done = first_part.trainer["max_steps"]
        if "max_time" in first_part.trainer:
            pause = Timer(first_part.trainer["max_time"]).time_remaining()
            done = min(done, math.ceil(pause / seconds))
            clock[0] += done * seconds
            last_part = first_part.changed(budget.second_part(done, done * seconds))
            clock[0] -= done * seconds
        updates = last_part.trainer["max_steps"]
        assert updates >= done
        assert updates % last_part.trainer["val_check_interval"] == 0
        return width, updates, clock[0] + seconds * updates + 50

    return run


@pytest.mark.parametrize(("minutes", "width"), [(2, 1), (12, 1), (20, 2), (60, 4), (600, 4)])
def test_more_time_buys_updates_and_then_a_larger_network_and_all_of_it_is_used(plan, minutes, width):
    chosen, _, seconds = plan(minutes)
    assert chosen == width
    assert 60 * minutes - 2 < seconds <= 60 * minutes


@pytest.mark.parametrize("slowdown", [0.3, 0.7, 1.5, 4])
@pytest.mark.parametrize("minutes", [12, 5000])
def test_a_machine_that_changes_its_speed_after_the_timing_still_ends_on_time(plan, minutes, slowdown):
    _, _, seconds = plan(minutes, slowdown=slowdown)
    assert 60 * minutes - 7 < seconds <= 60 * minutes


@pytest.mark.parametrize(("slowdown", "updates"), [(0.2, 1000), (1, 1000), (3, 600)])
def test_the_second_part_keeps_both_the_limit_on_updates_and_the_time(plan, slowdown, updates):
    assert plan(4, most_updates=1003, slowdown=slowdown)[1] == pytest.approx(updates, abs=4)


def test_after_a_stall_the_learning_rate_still_gets_updates_in_which_to_decay():
    out_of_time = Budget(10, time.monotonic() - 3600)
    assert out_of_time.second_part(800, 3600).trainer["max_steps"] == 1000


def test_a_small_data_set_gets_a_short_run_by_default(plan):
    assert plan(600, most_updates=1000)[:2] == (1, 1000)
    assert [default_minutes(cameras) / default_minutes(1) for cameras in (2, 4)] == [1.5, 2.5]


def test_slow_updates_do_not_leave_all_the_time_to_the_later_stages():
    arguments = Budget(4).first_part(SIZES[:1], lambda _: 0.7, reserved_seconds=30, reserved_updates=400)
    assert arguments.trainer["max_steps"] == pytest.approx((240 - 30 - 80) / 0.7, abs=5)


def test_too_little_time_is_said_and_the_demo_still_ends_with_a_model(plan):
    with pytest.warns(LitloomWarning, match="no time to train"):
        assert plan(0.5)[1] == budgets.FEWEST_UPDATES


@pytest.mark.parametrize(
    ("choice", "camera", "size"),
    [
        ({}, (480, 640), (48, 64)),
        ({"on_gpu": True}, (480, 640), (96, 128)),
        ({"on_gpu": True}, (64, 64), (64, 64)),
        ({"on_gpu": True, "earlier": (48, 64)}, (480, 640), (48, 64)),
        ({"earlier": (96, 128)}, (480, 640), (96, 128)),
        ({"earlier": (72, 96)}, (480, 640), (48, 64)),
        ({"height": 72}, (480, 640), (72, 96)),
        ({"width": 128}, (360, 640), (72, 128)),
        ({"height": 30, "width": 50, "on_gpu": True}, (480, 640), (30, 50)),
    ],
)
def test_the_size_follows_the_flags_the_device_and_the_folder(choice, camera, size):
    assert SizeChoice("demo", **choice).for_camera(*camera) == size


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--minutes", 0), "above 0"),
        (("--minutes", "nan"), "above 0"),
        (("--minutes", "inf"), "at most"),
        (("--height", 48), "--dataset-root"),
        (("--dataset-root", "set", "--height", 47), "even number"),
        (("--dataset-root", "set", "--width", 4096), "from 16 to 512"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_written(refused, flags, message):
    assert message in refused("demo", "--out", "out", *flags)
    assert not Path("out").exists()


@pytest.mark.slow
def test_the_flags_size_a_real_run_and_more_minutes_keep_the_vae(capsys):
    hand_robot("set")
    command = "demo", "--preset", "tiny", "--dataset-root", "set", "--out", "out", "--height", 16, "--width", 20
    assert litloom(*command, "--minutes", 0.01) == 0
    assert "Time: 0:00:" in capsys.readouterr().out
    assert Simulator.from_pretrained("out/model").size == (16, 20)
    assert checkpoint("out/world")["global_step"] == budgets.FEWEST_UPDATES
    assert litloom(*command, "--minutes", 0.02) == 0
    assert "since --minutes has changed" in capsys.readouterr().out
    assert not Path("out/previous/1/vae").exists()
    caching_seconds = json.loads(Path("out/demo.json").read_text())["caching_seconds"]
    assert litloom(*command) == 0
    assert "of the planned 0:00:01" in capsys.readouterr().out
    assert not Path("out/previous/2").exists()
    record = json.loads(Path("out/demo.json").read_text())
    assert record["minutes"] == 0.02
    assert record["caching_seconds"] >= caching_seconds > 0
    assert litloom(*command, "--episodes", "0-4") == 0
    assert json.loads(Path("out/demo.json").read_text())["minutes"] is None


@pytest.mark.slow
def test_a_paused_run_goes_on_to_the_end_of_its_schedule_and_is_then_complete(monkeypatch, capsys, recwarn):
    hand_robot("set")
    sized = budgets.with_updates(FitArguments(), 1000, 4).changed(FitArguments(trainer={"max_time": "00:00:00:01"}))
    monkeypatch.setattr(Budget, "first_part", lambda self, sizes, **_: sizes[0].changed(sized))
    command = "demo", "--preset", "tiny", "--dataset-root", "set", "--out", "out", "--minutes", 0.01
    assert litloom(*command) == 0
    assert capsys.readouterr().out.count("[5/8] litloom fit") == 2
    assert not [warning for warning in recwarn if "Timer" in str(warning.message)]
    last = checkpoint("out/world")
    assert last["global_step"] == last[CONFIG_KEY]["trainer"]["max_steps"] < 1000
    assert litloom(*command) == 0
    assert "holds these weights already" in capsys.readouterr().out
