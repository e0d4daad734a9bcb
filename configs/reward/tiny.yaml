# Seconds on a CPU: the built-in table, on which a hand pushes a puck to a goal.
seed_everything: 42
model:
  class_path: RewardModel
  init_args: {width: 4, warmup_steps: 2, total_steps: 10000}
data:
  class_path: RewardDataModule
  init_args: {episodes: 0-11, side: 16, batch_size: 4}
trainer:
  max_steps: 60
  val_check_interval: 30
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint:
  every_n_steps: 20
