# A robot and its objects before the fixed camera of the LeRobot data set that --data.path names.
seed_everything: 42
model:
  class_path: ObjectModel
data:
  class_path: ObjectDataModule
  init_args:
    val_fraction: 0.05
    test_fraction: 0.1
trainer:
  max_steps: 4000
  val_check_interval: 1000
  check_val_every_n_epoch: null
  log_every_n_steps: 50
