"""What holds for the length of one training batch: seeded generators, and whatever FSDP2 keeps unsharded."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from ..distributed.gathering import hold_for_batch
from ..distributed.sharding import FSDP2Strategy
from ..randomness import derive_seed, seeded

if TYPE_CHECKING:
    from ..module import TrainingModule


class BatchScope:
    """A context that one Lightning hook opens and another closes."""

    def __init__(self) -> None:
        self._seeding = ExitStack()
        self._unsharded: ExitStack | None = None

    @property
    def keeps_unsharded(self) -> bool:
        """Whether weights or gradients are being kept unsharded, in which case no optimiser may step."""
        return self._unsharded is not None

    def open(self, module: "TrainingModule") -> None:
        # Seed the global generators for each batch, so that dropout in a user's network also resumes exactly.
        seed = derive_seed(module.seed, "global", module.global_step, module.pending_batches, module.global_rank)
        self._seeding = ExitStack()
        self._seeding.enter_context(seeded(seed, module.device))
        strategy = module.trainer.strategy
        if isinstance(strategy, FSDP2Strategy) and (strategy.keep_gathered or strategy.reduce_once):
            self._unsharded = hold_for_batch(module.sharded_networks(), strategy.keep_gathered, strategy.reduce_once)

    def reshard(self) -> None:
        """Stop keeping anything unsharded, once the batch's passes are over."""
        if self._unsharded is not None:
            self._unsharded.close()
        self._unsharded = None

    def close(self) -> None:
        self.reshard()
        self._seeding.close()
