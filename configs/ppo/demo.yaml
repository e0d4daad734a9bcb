# Balances CartPole in under a minute, with the settings that Stable-Baselines3's authors tuned for it.
seed_everything: 42
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    entropy_coef: 0
    gamma: 0.98
    gae_lambda: 0.8
    n_epochs: 20
    n_rollout_steps: 256
    total_timesteps: 100000
    anneal_lr: true
    anneal_clip: true
data:
  class_path: GymDataModule
  init_args: {path: CartPole-v1}
trainer:
  max_epochs: -1
  accelerator: cpu # A network this small is faster on a CPU than on a GPU.
  val_check_interval: 100
  check_val_every_n_epoch: null
  log_every_n_steps: 5
checkpoint: {monitor: val/return, mode: max}
