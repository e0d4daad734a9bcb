# About a minute on two cores. Add --data.detector, and the --data.path that the detector was trained with.
seed_everything: 42
model:
  class_path: InterventionPolicy
  init_args: {scores_only: true, total_timesteps: 60000, anneal_lr: true}
data:
  class_path: InterventionDataModule
trainer:
  max_epochs: -1
  val_check_interval: 5
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint: {monitor: val/reward, mode: max}
