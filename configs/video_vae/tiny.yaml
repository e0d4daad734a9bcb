# A smoke test that takes seconds on a CPU. It runs every part, including the discriminator, but learns little.
model:
  class_path: VideoVAE
  init_args:
    network:
      class_path: LightAutoencoder
      init_args: {width: 16, encoder_blocks: 1, decoder_blocks: 1}
    discriminator:
      class_path: PatchDiscriminator
      init_args: {width: 8, layers: 2}
    disc_weight: 0.05
    disc_start: 10
    disc_warmup: 5
    lr: 3e-3
    warmup_steps: 2
data:
  class_path: VideoDataModule
  init_args: {clip_frames: 5, height: 32, room_episodes: 8}
trainer:
  max_steps: 40
  val_check_interval: 20
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint:
  every_n_steps: 10
