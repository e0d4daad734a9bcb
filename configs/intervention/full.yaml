# For large logs. The observation also includes the detector's embeddings. Add --data.detector and --data.path.
seed_everything: 42
model:
  class_path: InterventionPolicy
  init_args: {total_timesteps: 1000000}
data:
  class_path: InterventionDataModule
trainer:
  max_epochs: -1
  val_check_interval: 5
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint: {monitor: val/reward, mode: max}
