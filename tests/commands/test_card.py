"""An export's model card is true of that export: its scores, its data and its footage."""

import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from litloom.callbacks.score_record import ScoreRecord
from litloom.commands.demo.folder import DemoFolder
from litloom.commands.export.card.writing import card_text, write_card
from litloom.lit_models import Simulator
from support.cards import card_of, run_card_program
from support.data import CAMERA
from support.running import checkpoint, litloom

RELEASED = Path(__file__).parents[1] / "released/v1_0.2"
BEST = "run/checkpoints/best.ckpt"
TEST = "test", "--ckpt_path", BEST, "--model.perceptual", "none"
UNTESTED = "This model is untested"
HELD_OUT = "held out from both training and validation"


@pytest.fixture
def run(robot_demo):
    """A copy of a tested run."""
    return shutil.copytree(robot_demo / "world", Path("run"))


def exported(ckpt, *flags, out="export"):
    assert litloom("export", "--ckpt", ckpt, "--out", out, *flags) == 0
    return card_of(out)


def scores_in(card):
    return card.partition("## Scores")[2].partition("## Limits")[0]


def with_changed_tensor(saved, part):
    next(tensor for key, tensor in saved["state_dict"].items() if part in key).add_(1e-3)
    return saved


def test_the_demos_card_states_its_data_scores_and_footage(robot_demo):
    card = card_of(robot_demo / "model")
    assert ModelCard(card).data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    scores = json.loads((robot_demo / "world/test_metrics.json").read_text())
    names = "", "_repeat_first_frame", "_mean_picture", "_wrong_controls", "_vae"
    assert " | ".join(f"{scores[f'test/psnr{name}']:.1f}" for name in names) in card
    assert (robot_demo / "world/test_verdict.txt").read_text().strip() in card
    data = "4 trained on, and 2 held out", f"`{CAMERA}`", "24 pixels high and 32 wide", "3 numbers, from `action`"
    for words in (*data, HELD_OUT, "at most 0.8 s", "recorded actions of 6 episodes", "true video of 6 episodes"):
        assert words in card
    assert "it was given" not in card
    assert not (robot_demo / "model/vae/README.md").exists()
    assert run_card_program(robot_demo / "model")["frames"].shape == (1, 24, 32, 3)


def test_the_program_of_a_model_that_takes_commands_runs(demo):
    assert UNTESTED in card_of(demo / "model")
    assert "built-in" in card_of(demo / "model")
    assert run_card_program(demo / "model")["frames"].shape[1:] == (32, 32, 3)


def test_an_export_of_an_export_keeps_the_scores_and_leaves_an_edited_card_alone(robot_demo, capsys):
    shutil.copytree(robot_demo, "out")
    card = exported("out/model")
    assert scores_in(card) == scores_in(card_of("out/model"))
    assert "holds no footage" in card
    assert "sim.starts" not in card
    assert "README.md" not in capsys.readouterr().err

    Path("out/model/README.md").write_text("mine")
    write_card(Path("out/model"))
    assert DemoFolder(Path("out")).export_is_current(None, None)
    assert Simulator.from_pretrained("out/model").starts
    assert exported("out/model", out="again") == card
    assert "copy over any text of yours" in capsys.readouterr().err
    assert card_of("out/model") == "mine"


def test_scores_of_other_weights_stay_off_the_card(run, refused, capsys):
    torch.save(with_changed_tensor(checkpoint(run, "best"), "network."), BEST)
    assert UNTESTED in exported(BEST)
    assert "measured other weights" in capsys.readouterr().err
    assert not Path("export/test_record.json").exists()
    assert "measured other weights" in refused("export", "--ckpt", BEST, "--scores", run, "--out", "new")
    assert "has no test_record.json" in refused("export", "--ckpt", BEST, "--scores", "export", "--out", "new")
    (run / "test_record.json").write_text("{")
    assert "is damaged" in refused("export", "--ckpt", BEST, "--scores", run, "--out", "new")
    assert not Path("new").exists()


def test_scores_of_another_decoder_stay_off_the_card(run, robot_demo, capsys):
    torch.save(with_changed_tensor(checkpoint(robot_demo / "vae"), "decoder."), "tuned.ckpt")
    assert UNTESTED in exported(BEST, "--vae", "tuned.ckpt")
    assert "another VAE's decoder" in capsys.readouterr().err


def test_the_scores_of_an_ema_go_with_it_through_two_exports(run):
    saved = checkpoint(run, "best")
    saved["hyper_parameters"]["ema_decay"] = 0.9
    for key, tensor in list(saved["state_dict"].items()):
        if key.startswith("network."):
            saved["state_dict"][key.replace("network.", "ema.", 1)] = 0.9 * tensor
    torch.save(saved, BEST)
    assert litloom(*TEST, "--data.horizon_seconds", 0.4, "--trainer.limit_test_batches", 1) == 0
    card = exported(BEST)
    assert "`--data.horizon_seconds 0.4`, `--trainer.limit_test_batches 1`" in card
    assert "at most 0.4 s" in card
    assert exported("export", out="again") == card


@pytest.mark.parametrize(
    ("part", "words"), [("val", "It scored the validation data"), ("nowhere", "It scored other data")]
)
def test_a_test_of_other_episodes_says_so(run, part, words):
    saved = checkpoint(run, "best")
    split = saved["litloom"]["episode_split"]
    if part == "val":
        split.update(val=split["val"] + split["test"], test_fraction=0)
        saved["datamodule_hyper_parameters"]["test_fraction"] = 0
    split["test"] = ""
    torch.save(saved, BEST)
    assert litloom(*TEST) == 0
    card = exported(BEST)
    assert words in card
    assert HELD_OUT not in card


def test_a_data_set_is_named_only_by_its_name_on_the_hub(run):
    saved = checkpoint(run, "best")
    saved["litloom"]["origin"]["dataset_root"] = "/home/alice/hub/datasets--my-lab--robot_v1.2/snapshots/abc"
    torch.save(saved, BEST)
    card = exported(BEST)
    assert ModelCard(card).data.datasets == ["my-lab/robot_v1.2"]
    assert "alice" not in card + Path("export/config.json").read_text()
    assert exported("export", out="again") == card


def test_the_limits_name_the_actions_whose_values_the_network_ignores(run):
    saved = checkpoint(run, "best")
    is_idle = saved["state_dict"]["network.activity.is_idle"].view(-1, 3)
    is_idle[:] = False
    torch.save(saved, BEST)
    assert "only the changes" not in exported(BEST)
    is_idle[:, 1] = True
    torch.save(saved, BEST)
    card = exported(BEST, out="idle")
    names = Simulator.from_pretrained("idle").model.origin.action_names
    assert f"only the changes of `{names[1]}`, which" in card


class Rendered(HTMLParser):
    def __init__(self, card):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(ModelCard(card).text))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def card_with_names(name):
    """The card of `model`, with this name for a camera, a column, an action, a task and a further score."""
    config = json.loads(Path("model/config.json").read_text())
    config["litloom"]["origin"].update(views=[name, "b"], camera_sizes=[[48, 64]] * 2)
    config["litloom"]["origin"].update(action_keys=[name], action_names=[name], tasks=[name])
    config["litloom"]["inputs"]["text_dim"] = 8
    Path("model/config.json").write_text(json.dumps(config))
    own = {"psnr": 20.0, "psnr_low": 19.0, "psnr_high": 21.0, "psnr_repeat_first_frame": 25.0, "new": 0.5}
    scores = {f"{name}/{key}": value for key, value in own.items()}
    record = replace(ScoreRecord.read(Path("model")), scores=scores, verdict=" ".join(name.split()))
    Path("model/test_record.json").write_text(record.to_json())
    return card_text(Path("model"))


@pytest.mark.parametrize(
    "name",
    ["<b>a</b> [b](c) ![d](e) *f* _g_ ~~h~~ &amp;", "a`b | c\\|d <i> __e__", "# a\n---\n```\n- b: c", "/机器/rgb"],
)
def test_the_users_names_stay_text(robot_demo, name):
    shutil.copytree(robot_demo / "model", "model")
    expected = Rendered(card_with_names("harmless"))
    card = card_with_names(name)
    found = Rendered(card)
    assert found.tags == expected.tags
    assert found.text.count(" ".join(name.split())) >= expected.text.count("harmless") - 2  # Two are in the program.
    assert "| 20.0 (19.0 to 21.0) | 25.0 |" in card
    assert "it was no better than repeating the first frame" in card


@pytest.mark.parametrize("name", ["video_vae", "detector"])
def test_another_pipeline_gets_a_short_card(name):
    assert litloom("test", "--ckpt_path", RELEASED / f"{name}.ckpt", "--trainer.default_root_dir", "tested") == 0
    card = exported(RELEASED / f"{name}.ckpt", "--scores", "tested")
    loss = json.loads(Path("tested/test_metrics.json").read_text())["test/loss"]
    assert f"| `loss` | {loss:.4g} |" in card
    assert "It scored the validation data" in card
    assert run_card_program("export")["model"].pipeline == name
    assert exported("export", out="again") == card
