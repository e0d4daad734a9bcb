# Continuous actions: swings Pendulum up in about a minute.
seed_everything: 42
model:
  class_path: PPO
  init_args: {lr: 1e-3, entropy_coef: 0, gamma: 0.9, n_epochs: 10, batch_size: 128, total_timesteps: 150000, eval_episodes: 50}
data:
  class_path: GymDataModule
  init_args: {path: Pendulum-v1}
trainer:
  max_epochs: -1
  accelerator: cpu
  val_check_interval: 15
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint: {monitor: val/return, mode: max}
