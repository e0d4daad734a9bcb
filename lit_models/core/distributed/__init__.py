"""Running on several processes: collectives, FSDP2, spawned ranks and workers."""
