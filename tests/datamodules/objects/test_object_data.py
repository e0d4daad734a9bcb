"""The clips of an object model, against the episodes that they are cut from."""

import pytest
import torch

from litloom.datamodules import ObjectDataModule
from litloom.datamodules.loader import SampleKey
from litloom.datamodules.objects import module
from litloom.datamodules.objects.table import table_episode
from support.table import table_set


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Episode n has 26 - 2n rows, and every third picture is kept."""

    def shortened(number, columns):
        return {key: values[: 26 - 2 * number] for key, values in columns.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "KEPT_PICTURES", 60)
        data = ObjectDataModule(table_set(tmp_path_factory.mktemp("set"), 12, shortened), clip_rows=6)
        data.setup()
    return data


def test_each_clip_holds_its_episodes_own_rows_labels_and_picture(data):
    clips = data._train_set()
    assert clips.tracked.picture_step == 3
    keys = [SampleKey(item, int(torch.randint(2**40, ()))) for item in range(len(clips))]
    batch = clips[keys]
    assert not batch["mask"].all()
    for row, key in enumerate(keys):
        window = clips._window(key)
        recorded = table_episode(clips.tracked.spans[window.episode].episode)
        steps = int(batch["mask"][row].sum())
        assert steps == window.length - 1
        for name, count in (("state", steps + 1), ("action", steps), ("reward", steps)):
            assert (batch[name][row, :count].numpy() == recorded[name][window.start :][:count]).all()
        assert (batch["previous_state"][row].numpy() == recorded["state"][max(0, window.start - 1)]).all()
        picture = recorded["video"][window.start + batch["picture_rows"][row, 0]]
        assert (batch["pictures"][row, 0].float() - torch.from_numpy(picture)).abs().mean() < 4


def test_a_lone_held_out_episode_gets_a_training_episodes_actions_as_its_control(data):
    (batch,) = data.test_dataloader()
    assert batch["mask"].tolist() == [[True] * 3]
    assert (batch["wrong_action"][0].numpy() == table_episode(0)["action"][:3]).all()
