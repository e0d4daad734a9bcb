import copy
import math

import pytest
import torch
from torch import nn

from litloom.lit_models.core.optimizer import MuonAdamW, OptimizerConfig, orthogonalize
from litloom.lit_models.core.training.schedules import Schedule


def newton_schulz(matrix):
    x = matrix / matrix.norm()
    for _ in range(5):
        x = 3.4445 * x - 4.7750 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
    return x


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_orthogonalize_keeps_the_directions_and_evens_out_their_lengths(shape):
    matrices = torch.randn(3, *shape)
    for matrix, result in zip(matrices, orthogonalize(matrices), strict=True):
        u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
        core = u.T @ result @ vh.T
        torch.testing.assert_close(core, core.diag().diag(), rtol=0, atol=1e-4)
        assert 0.65 < core.diag().min() <= core.diag().max() < 1.25
    assert not orthogonalize(torch.zeros(1, *shape)).any()


@pytest.mark.parametrize("muon_lr", [None, 0.03])
def test_it_equals_torchs_adamw_and_muon_written_out(muon_lr):
    blocks = nn.ModuleList([nn.Linear(4, 6), nn.Linear(4, 6), nn.Conv2d(2, 3, 3)])
    ours = nn.ModuleDict({"stem": nn.Linear(3, 4), "blocks": blocks})
    theirs = copy.deepcopy(ours)
    optimizer = MuonAdamW(OptimizerConfig(ours, lambda step: 1.0, 0.01, muon_lr, (0.8, 0.9), 0.1, None))
    momenta = {block.weight: 0 for block in theirs["blocks"] if muon_lr}
    rest = [p for p in theirs.parameters() if p not in momenta]
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in rest]
    adamw = torch.optim.AdamW(groups, 0.01, (0.8, 0.9))
    for _ in range(4):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimizer.step()
        adamw.step()
        for p in momenta:
            momenta[p] = 0.95 * momenta[p] + p.grad
            update = newton_schulz((p.grad + 0.95 * momenta[p]).flatten(1))
            p.data = p.data * (1 - muon_lr * 0.1) - muon_lr * 0.2 * max(update.shape) ** 0.5 * update.view_as(p)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("muon_layers", "lists_them", "expected"),
    [("blocks", True, ["blocks.0"]), ("hidden", True, ["stem", "blocks.0"]), ("hidden", False, ["blocks.0"])],
)
def test_muon_takes_the_hidden_layers_only_if_it_is_asked_and_the_network_lists_them(muon_layers, lists_them, expected):
    layers = {"stem": nn.Linear(3, 4), "blocks": nn.ModuleList([nn.Linear(4, 4)]), "head": nn.Linear(4, 2)}
    network = nn.ModuleDict(layers)
    if lists_them:
        network.hidden_layers = [network["stem"]]
    optimizer = MuonAdamW(OptimizerConfig(network, muon_lr=0.01, muon_layers=muon_layers))
    (group,) = (group for group in optimizer.param_groups if group["muon"])
    assert group["param_names"] == [f"{name}.weight" for name in expected]


def test_the_schedules_follow_their_formulas_and_never_start_at_zero():
    linear, cosine = Schedule("linear", 1000, 100_000, 0.1), Schedule("cosine", 2000, 202_000, 0.1)
    assert [linear(step) for step in (0, 999, 1000, 50_500, 95_000, 10**6)] == pytest.approx(
        [1e-3, 1, 1, 0.5, 0.1, 0.1]
    )
    quarter = 0.1 + 0.45 * (1 + math.cos(math.pi / 4))
    assert [cosine(step) for step in (0, 2000, 52_000, 202_000, 10**6)] == pytest.approx([5e-4, 1, quarter, 0.1, 0.1])
