# Distils a teacher of about a million parameters in minutes on two CPU cores. Add --model.teacher, and give the data
# that the teacher was trained on.
model:
  class_path: WorldDistiller
  init_args:
    consistency_steps: 400
    consistency_levels: 24
    consistency_lr: 2e-4
    lr: 5e-5
    critic_lr: 1e-3
    critic_updates: 3
    ema_decay: 0.95
    betas: [0.5, 0.99]
    min_lr_ratio: 0.1
data:
  class_path: LatentDataModule
  init_args: {clip_frames: 9, batch_size: 8, room_episodes: 1000}
trainer:
  max_steps: 1000
  val_check_interval: 200
  check_val_every_n_epoch: null
  log_every_n_steps: 20
