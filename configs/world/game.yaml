# A simulator of a game recorded by `litloom record`, on a cache made with video_vae/robot. It assumes that the whole
# image may move in one step, and does not return to the first frame.
# Set --data.frame_stride to give at most 17.5 steps per second.
model:
  class_path: WorldModel
  init_args:
    network:
      class_path: WorldUNet
      init_args: {width: 32, flow_scale: 0.15}
    chunk_latent_num: 1
    memory_window_size: 1
    lone_first_frame: true
    prediction: clean
    sampling_steps: 1
    self_forcing_start: 0
    huber_delta: 0.03
    lr: 2e-3
    muon_lr: 6e-3
    betas: [0.9, 0.95]
    warmup_steps: 20
    total_steps: null
    min_lr_ratio: 0.01
data:
  class_path: LatentDataModule
  init_args:
    clip_frames: 5
    random_offset: true
    batch_size: 8
    horizon_seconds: 2
    val_fraction: 0.05
    test_fraction: 0.1
trainer:
  max_steps: 4000
  val_check_interval: 2000
  check_val_every_n_epoch: null
  log_every_n_steps: 20
