"""The benchmarks reach into the modules, so a change there can break them."""

import importlib
import math
import re
from pathlib import Path

import pytest
import torch
from bare import Loop
from lightning.pytorch import Callback

from support.benchmarks import FOLDER, run_benchmark, write_stand_ins
from support.pipelines import PIPELINES
from support.running import litloom

KEYS = {
    "cache": "plain_fps fps speedup error speedup_bf16 decode_fps peak_mib memory_growth",
    "distillation": "gap_closed gap_closed_own_settings gap_closed_first_stage control_loss_db speedup speedup_batched "
    "frechet control_gain_db long_frechet long_houses",
    "facts": "tokens own_words reworded first_source_right",
    "forgetting": "first_plays_loss plain_plays_loss replay_code_loss forgetting_removed forgetting_removed_no_memory",
    "full_memory": "video_vae memory_lm detector world world_chunked world_lora distill_consistency distill_dmd "
    "distill_lora_consistency distill_lora_dmd",
    "memory_lm": "throughput_ratio consolidation_growth throughput_ratio_million recall_at_32 perplexity_over_exact "
    "index_seconds peak_gigabytes_million",
    "minutes": "by_minutes",
    "options": "graph_breaks video_vae world memory_lm detector causal_vae",
    "overhead": "worst_ratio worst_data_wait ppo_ratio intervention_ratio ratios data_wait ms",
    "pictures": "distance_ratio enlarged_distance_ratio psnr enlarged_psnr frozen_psnr enlarged_share change_ratio "
    "realtime_factor held_psnr small_psnr small_gain_db demo_minutes demo_gigabytes wrist_distance_ratio "
    "can_stays_as_recorded can_stays_open_hand training_speedup",
    "play": "fps fps_over_simulator memory_growth paced_fps latency_ms latency_ms_p95",
    "ppo": "seconds_to_solve time_to_solve_speedup speedup steps_ratio solved sb3_solved pendulum_return",
    "ppo_pixels": "caught sb3_caught seconds sb3_seconds",
    "ranking": "pusht_pearson pusht_mmrv pusht_pearson_validation_error metaworld_pearson metaworld_mmrv "
    "metaworld_pearson_validation_error metaworld_successes_pearson metaworld_successes_mmrv",
    "rollout": "speedup speedup_rebuilt speedup_rebuilt_full_window speedup_rebuilt_static speedup_rebuilt_8_steps "
    "memory_growth",
    "sharding": "state_ratio ratios",
    "simulator": "step_ms step_growth imagine_speedup transformer_step_ms transformer_imagine_speedup rooms_step_ms "
    "retrieval_growth steps_per_second mujoco_steps_per_second speedup_over_mujoco",
    "startup": "seconds startup_growth over_opening_every_episode",
    "traffic": "gathers reductions bytes_per_parameter operator_ratio muon_bytes_per_parameter chunked_gathers "
    "chunked_held_gathers lora_bytes_per_parameter",
    "video_vae": "loader_speedup peak_mib memory_growth",
    "world_ablation": "psnr_labels_only psnr_prope psnr_window psnr_overlap prope_gain_db overlap_gain_db",
    "world_step": "gradient_error speedup chunked_speedup memory_ratio layerwise_memory_ratio "
    "checkpointed_layerwise_mib",
}
"""The figures of each benchmark that the manual reports."""
QUICK = "facts", "forgetting", "ppo", "ppo_pixels", "startup", "world_ablation", "world_step"
TESTED_ELSEWHERE = "gpu_check", "gpu_parts", "samples"


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_ins")
    write_stand_ins(folder)
    return folder


def benchmark_case(name):
    if name in QUICK:
        return name
    return pytest.param(name, marks=pytest.mark.slow)


def assert_finite(figures):
    assert figures
    for key, value in figures.items():
        if isinstance(value, dict):
            assert_finite(value)
        elif value is None:
            assert key == "speedup_bf16"  # Not every processor has bf16 instructions.
        elif key != "device":
            assert math.isfinite(value), key


@pytest.mark.parametrize("name", [benchmark_case(name) for name in KEYS])
def test_it_runs_to_its_line_of_json_at_the_tiny_size(name, stand_ins):
    figures = run_benchmark(name, stand_ins)
    assert set(KEYS[name].split()) <= figures.keys()
    assert_finite(figures)


def test_every_script_is_run_here_and_by_make_bench():
    scripts = {path.stem for path in FOLDER.glob("*.py") if '__name__ == "__main__"' in path.read_text()}
    assert scripts == {*KEYS, *TESTED_ELSEWHERE}
    makefile = (FOLDER.parent / "Makefile").read_text()
    listed = re.search(r"^BENCHMARKS \?= (.*)", makefile, re.MULTILINE).group(1)
    assert set(listed.split()) == KEYS.keys()


def test_every_key_in_the_manual_is_checked():
    page = (FOLDER.parent / "docs/benchmarks.md").read_text()
    in_brackets = re.findall(r"\(`(\w+)`", page)
    in_tables = re.findall(r"^\| `(\w+)` \| \d", page, re.MULTILINE)
    checked = " ".join(KEYS.values()).split()
    assert {*in_brackets, *in_tables} <= set(checked)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_it_imports(path):
    assert importlib.import_module(path.stem).__doc__


class BareStep(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        loop = Loop(module)
        loop.prepare(batch)()
        pairs = zip(loop.network.parameters(), module.network.parameters(), strict=True)
        Path("trained").write_text(str(any(not torch.equal(*pair) for pair in pairs)))


@pytest.mark.parametrize("pipeline", [one for one in PIPELINES if one.compiles], ids=lambda one: one.name)
def test_the_bare_loop_trains_its_own_copy(pipeline, monkeypatch):
    monkeypatch.setattr("support.faults.BareStep", BareStep, raising=False)
    monkeypatch.setattr(BareStep, "__module__", "support.faults")
    flags = ["--trainer.max_steps", 1, "--trainer.limit_val_batches", 0]
    flags += ["--trainer.callbacks+", "support.faults.BareStep"]
    if pipeline.name == "intervention":
        flags += ["--model.bc", False]
    assert litloom(*pipeline.fit("run", *flags)) == 0
    assert Path("trained").read_text() == "True"
