# Also log to Weights & Biases. Nothing else contacts it.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: litloom
