# Also log to Weights & Biases. Without this overlay, litloom never contacts W&B.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: litloom
