# Runs in seconds on a CPU, in a built-in environment whose state is saved in checkpoints.
seed_everything: 42
model:
  class_path: PPO
  init_args: {lr: 3e-3, n_rollout_steps: 128, batch_size: 64, total_timesteps: 5120}
data:
  class_path: GymDataModule
trainer:
  max_epochs: -1
  val_check_interval: 20
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint: {every_n_steps: 10, monitor: val/return, mode: max}
