# The recipe of version 0.2, which world/simulator improves on.
# A simulator of a robot, on a cache made with video_vae/robot. It generates one frame per step by warping its
# conditioning frames, and trains on its own outputs (self-forcing).
# Set --data.frame_stride to give 5 to 7.5 steps per second, as `litloom demo` does.
model:
  class_path: WorldModel
  init_args:
    network:
      class_path: WorldUNet
    chunk_latent_num: 1
    memory_window_size: 1
    lone_first_frame: true
    prediction: clean
    sampling_steps: 1
    self_forcing_start: 0
    self_forcing_chunks: 4
    patch_loss_share: 0.9
    latent_jitter: 0.25
    latent_shift: 2
    keep_detail: true
    lr: 2e-3
    muon_lr: 6e-3
    betas: [0.9, 0.95]
    warmup_steps: 20
    total_steps: null
    min_lr_ratio: 0.01
data:
  class_path: LatentDataModule
  init_args:
    clip_frames: 13
    first_frame_gap: 48
    random_offset: true
    batch_size: 16
    horizon_seconds: 2
    val_fraction: 0.05
    test_fraction: 0.1
trainer:
  max_steps: 2000
  val_check_interval: 500
  check_val_every_n_epoch: null
  log_every_n_steps: 20
