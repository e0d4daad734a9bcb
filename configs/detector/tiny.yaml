# Seconds on a CPU, with no download: a one-layer encoder on synthetic conversations.
seed_everything: 42
model:
  class_path: RiskDetector
  init_args: {lr: 1e-2, warmup_steps: 2, bootstrap_samples: 100}
data:
  class_path: DialogueDataModule
trainer:
  max_steps: 80
  val_check_interval: 40
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint:
  every_n_steps: 20
