# The VAE for world/simulator. It encodes single frames, preprocessed as `litloom cache` does, so give both commands the
# same views, height and width. It downsamples only 2×, so that warping the latents moves the image without blur.
model:
  class_path: VideoVAE
  init_args:
    network:
      class_path: LightAutoencoder
      init_args: {width: 32, encoder_blocks: 1, decoder_blocks: 2, time_stride: 1, space_stride: 2}
    perceptual: resnet # The perceptual network is loaded only by `test`.
    perceptual_weight: 0
    disc_weight: 0
    kl_weight: 1e-6
    lr: 3e-3
    muon_lr: 5e-3
    total_steps: null
    min_lr_ratio: 0.01
data:
  class_path: VideoDataModule
  init_args:
    as_cached: true
    height: 48
    width: 64
    crop_size: 32
    clip_frames: 1
    target_fps: 5
    batch_size: 8
    iters_per_epoch: 500
    val_fraction: 0.05
    test_fraction: 0.1
trainer:
  max_steps: 2000
  val_check_interval: 1000
  check_val_every_n_epoch: null
  log_every_n_steps: 20
