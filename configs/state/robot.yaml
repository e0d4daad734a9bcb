# A model of a robot's state, from the rows of the LeRobot data set that --data.path names. It reads no video.
model:
  class_path: StateModel
data:
  class_path: StateDataModule
  init_args:
    val_fraction: 0.05
    test_fraction: 0.1
trainer:
  max_steps: 320
  val_check_interval: 40
  check_val_every_n_epoch: null
  log_every_n_steps: 10
