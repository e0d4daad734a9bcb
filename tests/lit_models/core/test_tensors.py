import pytest

from support.gathering import gather_every_shape
from support.running import in_processes


@pytest.mark.slow
def test_uneven_and_replicated_shards_gather_to_the_whole_tensor():
    assert in_processes(4, target=gather_every_shape) == [0] * 4
