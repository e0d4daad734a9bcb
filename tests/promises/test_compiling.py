"""`--model.compile true`: whole graphs, a fixed number of them, and the same training."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

from litloom.lit_models import CausalAutoencoder, VideoVAE, WorldModel
from litloom.lit_models.core.training import blocks
from support.faults import using
from support.pipelines import PIPELINES
from support.running import history, in_processes, litloom, plain_trainer, weights


@pytest.fixture
def graphs(monkeypatch):
    """Counts the graphs that are traced, and runs them without generating code, which would take minutes."""
    backend, compile_with = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_with(function, backend=backend))
    torch._dynamo.reset()
    counters.clear()
    blocks._compiled.cache_clear()
    yield backend
    blocks._compiled.cache_clear()
    assert not counters["graph_break"]


@pytest.mark.slow
@pytest.mark.supervised
@pytest.mark.compiles
def test_it_traces_without_a_break_and_trains_the_same(pipeline, unbroken, graphs):
    assert litloom(*pipeline.fit("run", "--model.compile", "true")) == 0
    assert 0 < graphs.frame_count <= 12
    torch.testing.assert_close(weights("run"), weights(unbroken), rtol=0, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rank", ["null", 2])
def test_a_distiller_trains_the_same_when_it_is_compiled(graphs, rank):
    distill = next(pipeline for pipeline in PIPELINES if pipeline.name == "distill")
    flags = "--model.lora_rank", rank, "--trainer.limit_val_batches", 0
    assert litloom(*distill.fit("plain", *flags)) == 0
    assert litloom(*distill.fit("run", *flags, "--model.compile", "true")) == 0
    assert 0 < graphs.frame_count <= 24
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=0, atol=2e-5)


def test_more_chunks_and_a_longer_memory_need_no_more_graphs(graphs):
    def train(frames):
        model = WorldModel(chunk_latent_num=2, memory_window_size=4, compile=True, activation_checkpointing=True)
        plain_trainer(max_steps=1).fit(model, DataLoader([{"video": torch.randn(frames, 3, 4, 4)}]))
        return graphs.frame_count

    assert 0 < train(8) == train(20)  # Four chunks are the fewest that have a pass without gradients.


@pytest.mark.slow
@pytest.mark.parametrize("layerwise", [False, True])
def test_batches_with_and_without_a_mask_are_each_compiled_once(graphs, layerwise):
    def train(*lengths):
        clips = [{"video": torch.randn(8, 3, 4, 4)} for _ in lengths]
        for clip, length in zip(clips, lengths, strict=True):
            if length < 8:
                clip["frame_mask"] = torch.arange(8) < length
        model = WorldModel(chunk_latent_num=2, compile=True, layerwise=layerwise)
        plain_trainer(max_steps=len(clips)).fit(model, DataLoader(clips))
        return graphs.frame_count

    assert 0 < train(8, 5) == train(3, 8, 7, 8)


@pytest.mark.slow
def test_the_published_autoencoder_traces_without_a_break(graphs):
    model = VideoVAE(CausalAutoencoder(2, (4, 8), 1, 1, 2), disc_weight=0, compile=True, ema_decay=0.9)
    loader = DataLoader([{"video": torch.rand(3, 3, 8, 8)}])
    plain_trainer(max_steps=1).fit(model, loader, loader)
    first = graphs.frame_count
    plain_trainer(max_steps=3).fit(model, loader, loader)
    assert 0 < first == graphs.frame_count


@pytest.mark.slow
@pytest.mark.supervised
@pytest.mark.compiles
def test_generated_code_trains_the_same_under_fsdp_and_resumes_without_it(pipeline, unbroken):
    flags = *pipeline.on(2, "fsdp"), "--model.compile", "true", *using("Terminate", batch=3)
    assert in_processes(2, *pipeline.fit("run", *flags)) == [143, 143]
    assert (
        litloom(*pipeline.fit("run", "--ckpt_path", "last", "--model.compile", "false", *pipeline.batches_of(4))) == 0
    )
    for ours, theirs in zip(history("run"), history(unbroken), strict=True):
        assert ours[pipeline.loss] == pytest.approx(theirs[pipeline.loss], rel=1e-3)
