# Trains LightAutoencoder in a minute or two on two CPU cores. An adversarial loss does not help in so short a run.
model:
  class_path: VideoVAE
  init_args:
    network:
      class_path: LightAutoencoder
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
  init_args: {crop_size: 32, room_episodes: 200, iters_per_epoch: 500}
trainer:
  max_steps: 3000
  val_check_interval: 1000
  check_val_every_n_epoch: null
  log_every_n_steps: 20
