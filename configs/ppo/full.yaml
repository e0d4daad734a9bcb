# The PPO paper's settings for continuous control. Name the task with --data.path.
seed_everything: 42
model:
  class_path: PPO
  init_args: {entropy_coef: 0, n_epochs: 10, batch_size: 64, total_timesteps: 1000000, normalize_observations: false}
data:
  class_path: GymDataModule
  init_args: {path: Pendulum-v1, n_envs: 1}
trainer:
  max_epochs: -1
  val_check_interval: 25
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint: {monitor: val/return, mode: max}
