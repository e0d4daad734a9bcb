"""`litloom evaluate` on the built-in table, whose policies have a known order."""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from litloom.commands.api import evaluate
from litloom.commands.evaluate.trials import Outcome, Trials
from litloom.lit_models import UserError
from litloom.lit_models.core.errors import LitloomWarning
from support.running import litloom
from support.table import CAMERA, STATE, TASK, table_set

pytestmark = pytest.mark.xdist_group("table")
HOSTILE = "<img src onerror alert(1)> $style"
POLICIES = """
import os, time
import numpy as np

def seen(picture, colour):
    rows, columns = (np.abs(picture - np.array(colour)).sum(axis=2) < 90).nonzero()
    return np.array([columns.mean(), rows.mean()])

class Pusher:
    def __init__(self, error="0"):
        self.error = np.array([0, float(error)])
    def reset(self):
        self.target = None
    def __call__(self, observation):
        print("What a policy prints does no harm.")
        if self.target is None:
            self.target = seen(observation["observation.image"], (60, 180, 80)) + self.error
        puck = seen(observation["observation.image"], (200, 40, 40))
        if np.linalg.norm(self.target - puck) < 2 or not 6 < puck[1] < 34:
            return np.zeros(2)
        direction = (self.target - puck) / np.linalg.norm(self.target - puck)
        to_behind = puck - 6 * direction - observation["observation.state"]
        velocity = to_behind / 1.5 + np.exp(-np.square(to_behind).sum() / 4) * direction
        return velocity / max(1, np.abs(velocity).max())

def raises(observation):
    raise KeyError("wrist")
def dies(observation):
    os._exit(7)
def hangs(observation):
    open("hanging.pid", "w").write(str(os.getpid()))
    time.sleep(600)
def nan(observation):
    return [0, np.nan]
def wide(observation):
    return np.zeros(3)
def nothing(observation):
    pass
def far(observation):
    return np.full((50, 2), -90)
def right(observation):
    return bool(observation["observation.state"][0] > 12)
"""
FAILURES = {
    "raises": "at step 1 from start 1 (episode 36), it raised KeyError: 'wrist'",
    "dies": "its process ended, with the status 7",
    "hangs": "did not answer within 2 s",
    "nan": "NaN or infinity",
    "wide": "the shape [3], and not [2] or [rows, 2]",
    "nothing": "this returned NoneType",
    "absent": "has no attribute 'absent'",
}


def flags(*policies):
    return [word for policy in policies for word in ("--policy", policy)]


@pytest.fixture
def mine():
    Path("mine.py").write_text(POLICIES)


@pytest.fixture(scope="module")
def evaluated(table_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    file = folder / "mine.py"
    file.write_text(POLICIES)
    good = f"good={file}:Pusher"
    policies = flags(f"{HOSTILE}={file}:Pusher:-9", f"broken={file}:raises", good, f"twin={file}:Pusher:0")
    arguments = "--ckpt", table_models / "model", "--steps", 40, "--videos", 2, "--out", folder
    fresh = "--dataset-root", table_set(folder / "set", 48), "--episodes", "36-47"
    assert litloom("evaluate", *arguments, *fresh, *policies) == 0
    return folder


def test_it_ranks_the_policies_and_says_which_are_too_close_to_call(evaluated):
    results = json.loads((evaluated / "evaluation.json").read_text())
    assert results["ranking"] == ["good", "twin", HOSTILE]
    assert results["episodes"][:4] == [36, 37, 38, 39]
    means = {policy["name"]: policy["mean"] for policy in results["policies"]}
    assert means["good"] == means["twin"] > 0.8
    assert max(means[HOSTILE], means["random"]) < 0.3
    assert means["idle"] == 0
    is_clear = {(pair["better"], pair["worse"]): pair["is_clear"] for pair in results["comparisons"]}
    assert not is_clear["good", "twin"]
    assert is_clear["good", HOSTILE]
    assert (results["can_judge"], results["warnings"], results["unfinished"]) == (True, [], [])
    assert "KeyError" in results["failed"][0]["traceback"]


@pytest.mark.parametrize("width", [1200, 360])
def test_the_page_needs_no_other_file_and_plays_a_starts_videos_together(evaluated, browser, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith("data:") or faults.append(request.url))
    page.set_content((evaluated / "evaluation.html").read_text(encoding="utf-8"))
    expect(page.locator("h1")).to_have_text("good scores highest, and is too close to call against twin")
    assert page.locator("#scores .policy th").all_text_contents() == ["good", "twin", HOSTILE]
    assert sorted(page.locator("#scores .control th").all_text_contents()) == ["idle", "random"]
    expect(page.locator("#differences .unclear").first).to_contain_text("≈ 0.00")
    expect(page.get_by_role("alert")).to_contain_text("broken failed")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    first, second = page.locator(".start").all()
    times = "videos => videos.map(video => video.currentTime)"
    first.get_by_role("button").click()
    expect(first.get_by_role("slider")).to_have_value(re.compile(r"^0\.\d+"))
    assert min(first.locator("video").evaluate_all(times)) > 0
    assert second.locator("video").evaluate_all(times) == [0] * 5
    first.get_by_role("slider").fill("0.25")
    expect(first.get_by_role("button")).to_have_text("Play")
    assert np.ptp(first.locator("video").evaluate_all(times)) < 0.01
    page.close()
    assert faults == []


def test_each_kind_of_failure_is_named_and_the_others_results_are_kept(table_models, mine, capsys):
    policies = flags(*(f"{name}=mine.py:{name}" for name in FAILURES), "mine:far")
    arguments = "--ckpt", table_models / "model", "--episodes", 36, "--timeout", 2, "--videos", 0, "--out", "out"
    assert litloom("evaluate", *arguments, *policies) == 0
    printed = capsys.readouterr().out
    for name, reason in FAILURES.items():
        assert re.search(f"^{name} failed: .*{re.escape(reason)}", printed, re.MULTILINE), printed
    assert json.loads(Path("out/evaluation.json").read_text())["ranking"] == ["mine:far"]
    assert "100% of the actions of mine:far lie far outside the recorded range" in printed
    assert "No policy is clearly better than both" in printed
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("hanging.pid").read_text()), 0)


def test_from_python_a_policy_sees_the_data_sets_keys_and_a_function_scores_it(table_models):
    def chunked(observation):
        assert observation["task"] == TASK
        assert (observation[CAMERA].dtype, observation[STATE].dtype) == (np.uint8, np.float32)
        with Path("calls").open("a") as file:
            file.write(".")
        return np.tile([0.5, 0], (4, 1))

    settings = {"success": lambda observation: observation[STATE][0], "steps": 8, "episodes": "36", "videos": 0}
    results = evaluate(ckpt=table_models / "model", policy=[chunked], **settings)
    means = {policy["name"]: policy["mean"] for policy in results["policies"]}
    assert means["chunked"] - means["idle"] == pytest.approx(8 * 0.75, abs=0.2)
    assert Path("calls").read_text() == ".."


def test_a_method_is_reset_through_its_object_and_paths_give_short_names(table_models):
    source = "class P:\n  def reset(self): self.n = 0\n"
    source += "  def act(self, _):\n    self.n += 1\n    return [self.n == 1, 0]\np = P()"
    for folder in ("first", "second"):
        Path(folder).mkdir()
        Path(folder, "p.py").write_text(source)
    policies = [f"{Path(folder).absolute()}/p.py:p.act" for folder in ("first", "second")]
    settings = {"success": lambda observation: observation[STATE][0], "steps": 2, "episodes": "36-37", "videos": 0}
    results = evaluate(ckpt=table_models / "model", policy=policies, **settings)
    scores = {policy["name"]: np.array(policy["scores"]) for policy in results["policies"]}
    assert scores["second/p.py:p.act"] - scores["idle"] == pytest.approx([1.5, 1.5], abs=0.2)
    assert "fewer than 6 starts" in results["warnings"][0]


def test_a_model_that_failed_its_controls_says_so_and_still_gives_videos(table_models, mine, capsys):
    arguments = "--ckpt", table_models / "demo/model", "--policy", "mine.py:far", "--steps", 4, "--videos", 1
    assert litloom("evaluate", *arguments, "--out", "plain") == 0
    printed = capsys.readouterr().out
    assert "This model cannot judge policies" in printed
    assert "Record episodes that fail" in printed
    assert Path("plain/evaluation.html").read_text(encoding="utf-8").count("<video") == 3
    assert litloom("evaluate", *arguments, "--success", "mine.py:right", "--episodes", 36, "--out", "scored") == 0
    results = json.loads(Path("scored/evaluation.json").read_text())
    assert (results["can_judge"], results["ranking"], results["score"]) == (False, [], "function")
    assert "mine" not in sys.modules


def test_a_data_sets_starts_leave_out_training_episodes_and_pictures_without_the_objects(table_models, mine):
    def blank_last(number, columns):
        return columns | {CAMERA: 0 * columns[CAMERA]} if number == 41 else columns

    root = table_set(Path("more"), 42, blank_last)
    with pytest.warns(LitloomWarning, match="Left out 1 of 8 starts"):
        results = evaluate(ckpt=table_models / "model", policy=["mine.py:far"], dataset_root=root, steps=1, videos=0)
    assert len(results["episodes"]) == 7
    assert results["episodes"][2:] == [36, 37, 38, 39, 40]


def test_short_recordings_of_new_starts_do_not_shorten_the_episodes(table_models, mine):
    root = table_set(Path("moments"), 1, lambda _, columns: {key: values[:12] for key, values in columns.items()})
    results = evaluate(ckpt=table_models / "model", policy=["mine.py:far"], dataset_root=root, episodes="0", videos=0)
    assert results["steps"] == 26


def test_mistakes_are_refused_before_anything_runs(table_models, evaluated, mine, refused):
    command = "evaluate", "--ckpt", table_models / "model", "--policy"
    assert "does not exist" in refused(*command, "other.py:act")
    assert "names no function" in refused(*command, "mine.py")
    assert "has no config.json" in refused(*command, evaluated)
    assert "would be replaced" in refused(*command, "mine.py:far", "--out", evaluated)
    assert "cannot be loaded" in refused(*command, "mine.py:far", "--success", "mine.py:absent")
    assert "holds only episodes 9,27,36-39" in refused(*command, "mine.py:far", "--episodes", 0)
    assert not Path("runs").exists()


def test_a_lerobot_checkpoint_without_lerobot_names_the_flag(table_models):
    Path("last/pretrained_model").mkdir(parents=True)
    Path("last/pretrained_model/config.json").write_text("{}")
    with pytest.raises(UserError, match="Every policy failed"):
        evaluate(ckpt=table_models / "model", policy=["last"], steps=1, videos=0, out="out")
    assert "--lerobot-python" in Path("out/evaluation.json").read_text()


def test_tiny_actions_are_taken_for_normalised_only_where_the_recorded_ones_are_large():
    def trials(low, high):
        reader = SimpleNamespace(range=(np.array([low]), np.array([high])))
        return SimpleNamespace(sim=SimpleNamespace(action_reader=reader))

    assert Trials.looks_normalized(trials(12, 511), Outcome("policy", largest_action=1))
    assert not Trials.looks_normalized(trials(12, 511), Outcome("policy", largest_action=300))
    assert not Trials.looks_normalized(trials(-3, 3), Outcome("policy", largest_action=1))


def test_a_mistyped_name_leaves_the_folder_free_and_training_episodes_are_marked(table_models, mine, refused):
    starts = "--dataset-root", table_models / "set", "--episodes", "0,1"
    arguments = "evaluate", "--ckpt", table_models / "model", *starts, "--steps", 1, "--videos", 0, "--out", "out"
    assert "Every policy failed" in refused(*arguments, "--policy", "mine.py:mistyped")
    assert litloom(*arguments, "--policy", "mine.py:far") == 0
    assert "The model trained on 2 of these episodes" in Path("out/evaluation.html").read_text(encoding="utf-8")
    assert "would be replaced" in refused(*arguments, "--policy", "mine.py:far")
