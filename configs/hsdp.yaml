# FSDP2 within each node, and replicas between the nodes. Add --trainer.num_nodes.
trainer:
  strategy:
    class_path: litloom.lit_models.FSDP2Strategy
    init_args: {shard_over: node}
  devices: auto
