# A smoke test that takes seconds on a CPU. It runs both stages on a toy teacher, unless --model.teacher names yours.
model:
  class_path: WorldDistiller
  init_args:
    teacher: builtin
    consistency_steps: 10
    consistency_levels: 8
    consistency_lr: 1e-3
    lr: 1e-4
    critic_lr: 1e-3
    critic_updates: 2
data:
  class_path: LatentDataModule
  init_args: {room_episodes: 8}
trainer:
  max_steps: 20
  val_check_interval: 10
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint:
  every_n_steps: 10
