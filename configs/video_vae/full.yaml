# Pyramid Flow's 335M network and first training stage, for 8 GPUs. Add --config ddp or fsdp, and --data.path.
model:
  class_path: VideoVAE
  init_args:
    network:
      class_path: CausalAutoencoder
    discriminator:
      class_path: PatchDiscriminator
    perceptual: lpips
    lr: 1e-4
    warmup_steps: 2000
data:
  class_path: VideoDataModule
  init_args:
    clip_frames: 17
    height: 256
    image_ratio: 0.1
    batch_size: 2
    iters_per_epoch: 2000
    num_workers: 8
    val_fraction: 0.01
trainer:
  max_steps: 200000
  precision: bf16-mixed
  val_check_interval: 2000
  check_val_every_n_epoch: null
checkpoint:
  every_n_steps: 2000
  keep_last: 2
  sharded: true
