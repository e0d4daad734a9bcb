# A simulator of a robot, on a cache made with video_vae/robot. It generates one frame per step by warping its
# conditioning frames, trains on its own outputs (self-forcing), and holds still when the actions do.
# Set --data.frame_stride to give 5 to 7.5 steps per second, as `litloom demo` does.
model:
  class_path: WorldModel
  init_args:
    network:
      class_path: WorldUNet
      init_args: {width: 32, flow_scale: 0.06, holds_still: true, reads_direction: true}
    memory_window_size: 1
    self_forcing_start: 0
    self_forcing_chunks: 3
    patch_loss_share: 0.5
    cauchy_delta: 0.2
    latent_jitter: 0.1
    latent_shift: 2
    latent_zoom: 0.12
    latent_distractors: 3
    augmented_share: 0.6
    keep_detail: true
    lr: 2e-3
    muon_lr: 5e-3
    muon_layers: hidden
    weight_decay: 0.3
    betas: [0.9, 0.95]
    warmup_steps: 20
    total_steps: null
    min_lr_ratio: 0.01
data:
  class_path: LatentDataModule
  init_args:
    clip_frames: 9
    first_frame_gap: 48
    random_offset: true
    time_reversal: 0.3
    batch_size: 20
    horizon_seconds: 2
    val_fraction: 0.05
    test_fraction: 0.1
trainer:
  max_steps: 3000
  val_check_interval: 1000
  check_val_every_n_epoch: null
  log_every_n_steps: 20
