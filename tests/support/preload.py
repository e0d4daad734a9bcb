"""What the fork server imports once. Frozen, it is neither scanned nor copied by each rank's collector."""

import gc

import gymnasium  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401

import litloom.commands.demo.command  # noqa: F401

gc.freeze()
