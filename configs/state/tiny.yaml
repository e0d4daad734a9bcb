# Seconds on a CPU: a model of the built-in arm's joints and gripper.
seed_everything: 42
model:
  class_path: StateModel
  init_args: {warmup_steps: 2, total_steps: 10000}
data:
  class_path: StateDataModule
  init_args: {horizon_seconds: 1, batch_size: 4}
trainer:
  max_steps: 60
  val_check_interval: 30
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint:
  every_n_steps: 20
