# Reward and success, from the cameras and the labels of the LeRobot data set that --data.path names.
seed_everything: 42
model:
  class_path: RewardModel
data:
  class_path: RewardDataModule
  init_args:
    val_fraction: 0.1
    test_fraction: 0.2
trainer:
  max_steps: 2000
  val_check_interval: 500
  check_val_every_n_epoch: null
  log_every_n_steps: 50
