# About a minute on two cores. Add --data.detector, and the --data.path that the detector was trained with.
# The entropy bonus keeps the policy from fitting the noise of a thousand turns.
seed_everything: 42
model:
  class_path: InterventionPolicy
  init_args: {scores_only: true, bc_epochs: 10, entropy_coef: 0.2, anneal_lr: true}
data:
  class_path: InterventionDataModule
trainer:
  max_epochs: -1
  val_check_interval: 5
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint: {monitor: val/reward, mode: max}
