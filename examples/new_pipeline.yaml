# The pipeline of new_pipeline.py. It learns in half a minute.
model:
  class_path: new_pipeline.PointFlow
data:
  class_path: new_pipeline.PointsDataModule
trainer:
  max_steps: 3000
  val_check_interval: 500
  check_val_every_n_epoch: null
