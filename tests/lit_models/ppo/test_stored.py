"""What a checkpoint may say about its environment, and which episodes score it."""

import json
import sys
from pathlib import Path
from typing import ClassVar

import pytest
import torch

from litloom.datamodules import GymDataModule
from litloom.lit_models import PPO, UserError
from litloom.lit_models.ppo import refuse_stored_factory, refuse_stored_kwargs
from support import envs
from support.running import litloom, plain_trainer

SMALL = {"n_rollout_steps": 8, "n_epochs": 1, "eval_episodes": 2}
CALLS = []


def counter(level="easy"):
    CALLS.append(level)
    return envs.Counter()


def trained(env=None, data=None):
    trainer = plain_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(PPO(env, **SMALL), data)
    trainer.save_checkpoint("a.ckpt")
    CALLS.clear()
    return "a.ckpt"


def score(agent, **how):
    return plain_trainer().test(agent, verbose=False, **how)[0]["test/return"]


@pytest.mark.parametrize("load", [PPO.from_pretrained, PPO.load_from_checkpoint])
def test_a_loaded_agent_calls_only_a_factory_that_the_caller_gives(load):
    agent = load(path := trained(counter))
    assert agent.act([[0.0]]).shape == (1,)
    for stage in ("fit", "validate", "test", "predict"):
        with pytest.raises(UserError, match="load it with env="):
            getattr(plain_trainer(max_steps=1), stage)(agent)
    assert not CALLS
    assert score(agent, datamodule=GymDataModule(counter)) == 3
    assert score(load(path, env=counter)) == 3
    assert score(load(trained(envs.Counter), env="support.envs:Counter")) == 3


def test_a_loaded_agent_runs_the_gymnasium_id_that_it_names():
    assert score(PPO.from_pretrained(trained("CartPole-v1"))) > 7


def test_the_built_in_environment_does_not_stand_in_for_one_of_the_same_sizes():
    path = trained(data=GymDataModule("MountainCar-v0"))
    with pytest.raises(UserError, match="trained in MountainCar-v0"):
        score(PPO.from_pretrained(path))
    with pytest.raises(UserError, match="trained in MountainCar-v0"):
        score(PPO(**SMALL), ckpt_path=path)
    assert score(PPO("MountainCar-v0", **SMALL), ckpt_path=path) == -200


@pytest.mark.parametrize("name", ["planted:make", "planted:Maze", "planted:Maze-v0", "planted:space/Maze"])
def test_a_stored_name_imports_nothing(name, monkeypatch):
    Path("planted.py").write_text("from support.envs import Counter as Maze")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(UserError, match=f"give --data.path {name}"):
        refuse_stored_factory(name)
    assert "planted" not in sys.modules


def test_stored_arguments_may_hold_only_numbers_and_plain_words():
    refuse_stored_kwargs({"map_name": "8x8", "desc": ["SF", "FG"], "g": 9.8, "more": {"on": True, "off": None}}, "")
    for value in ("pkg.Wrapper", "pkg:make", "maps/a", "f(1)", [{"wrappers": ["pkg.Wrapper"]}], {"pkg.Wrapper": 1}):
        with pytest.raises(UserError, match="may name code or a file"):
            refuse_stored_kwargs({"setting": value}, "")


def test_a_factory_and_arguments_that_name_a_file_must_be_given_again(refused):
    kwargs = {"level": "maps/a.txt"}
    path = trained(data=GymDataModule(counter, env_kwargs=kwargs))
    with pytest.raises(UserError, match="load it with path="):
        GymDataModule.load_from_checkpoint(path)
    with pytest.raises(UserError, match="load it with env_kwargs="):
        GymDataModule.load_from_checkpoint(path, path=counter)
    assert GymDataModule.load_from_checkpoint(path, path=counter, env_kwargs=kwargs).source.env is counter

    saved = torch.load(path)
    saved["datamodule_hyper_parameters"]["path"] = "support.envs:counter_on_a_map"
    torch.save(saved, "b.ckpt")
    test = "test", "--ckpt_path", "b.ckpt", "--data.path", "support.envs:counter_on_a_map"
    assert "give all of --data.env_kwargs again" in refused(*test)
    assert litloom(*test, "--data.env_kwargs", json.dumps(kwargs)) == 0


def test_a_test_and_a_prediction_play_none_of_the_episodes_that_validated_or_trained():
    class Watched(envs.Counter):
        seeds: ClassVar = set()

        def reset(self, *, seed=None, options=None):
            self.seeds.add(seed)
            return super().reset(seed=seed)

    agent = PPO(Watched, **SMALL)
    played = {}
    for stage in ("fit", "validate", "test", "predict"):
        Watched.seeds = set()
        getattr(plain_trainer(max_steps=1, val_check_interval=1), stage)(agent)
        played[stage] = Watched.seeds - {None}
    assert len(played["test"]) == len(played["validate"]) == 2
    assert played["validate"] < played["fit"]
    assert played["test"] == played["predict"]
    assert not played["test"] & played["fit"]
