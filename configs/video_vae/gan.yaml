# Sharpens a trained `demo` VAE: add --model.init_from, and the same --data.path. Only the decoder changes.
model:
  class_path: VideoVAE
  init_args:
    network:
      class_path: LightAutoencoder
    discriminator:
      class_path: PatchDiscriminator
      init_args: {width: 16, layers: 2}
    freeze_encoder: true
    perceptual: resnet
    perceptual_weight: 0
    disc_weight: 0.5
    disc_start: 0
    disc_warmup: 200
    disc_lr: 1e-3
    betas: [0.5, 0.9]
    lr: 5e-4
    ema_decay: 0.99
    total_steps: null
data:
  class_path: VideoDataModule
  init_args: {crop_size: 32, room_episodes: 200, iters_per_epoch: 200}
trainer:
  max_steps: 2200
  val_check_interval: 1100
  check_val_every_n_epoch: null
  log_every_n_steps: 20
