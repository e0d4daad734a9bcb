import pytest
import torch

from litloom.lit_models.memory_lm.common.search import MASKED_SIMILARITY, nearest


@pytest.mark.parametrize(("slots", "count"), [(0, 4), (3, 4), (100, 4), (128, 4), (512, 5), (1024, 32)])
def test_the_search_and_its_gradient_equal_sorting_every_score(slots, count):
    queries, keys = torch.randn(2, 7, 6).double().requires_grad_(), torch.randn(slots, 6).double()
    hidden = torch.rand(2, slots) < 0.3
    cosines, found = nearest(queries, keys, hidden, count)
    plain, order = (queries @ keys.T + MASKED_SIMILARITY * hidden[:, None]).sort(descending=True)
    torch.testing.assert_close((cosines, found), (plain[..., :count], order[..., :count]))
    weights = torch.randn_like(cosines)
    gradients = (
        torch.autograd.grad(x[..., :count], queries, weights, materialize_grads=True) for x in (cosines, plain)
    )
    torch.testing.assert_close(*gradients)
