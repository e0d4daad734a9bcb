# Runs in seconds on a CPU, with synthetic conversations and a toy detector that is trained during setup.
seed_everything: 42
model:
  class_path: InterventionPolicy
  init_args: {state_hidden: 32, bc_lr: 1e-2, bc_batch_size: 64, lr: 1e-3, n_rollout_steps: 256, batch_size: 128, total_timesteps: 2560, bootstrap_samples: 100}
data:
  class_path: InterventionDataModule
  init_args: {detector: builtin}
trainer:
  max_epochs: -1
  val_check_interval: 5
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint: {every_n_steps: 10, monitor: val/reward, mode: max}
