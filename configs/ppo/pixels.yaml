# Learns from pixels to catch a falling ball in the built-in game, in under a minute. --data.path names another task.
seed_everything: 42
model:
  class_path: PPO
  init_args: {lr: 1e-3, n_rollout_steps: 512, batch_size: 128, total_timesteps: 40000, anneal_lr: true, eval_episodes: 100}
data:
  class_path: GymDataModule
  init_args: {path: "litloom.lit_models.ppo.catch:Catch"}
trainer:
  max_epochs: -1
  val_check_interval: 20
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint: {monitor: val/return, mode: max}
