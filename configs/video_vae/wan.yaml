# Fine-tunes only the decoder of Wan's VAE, so that its latents stay valid. For a GPU; add --data.path. Wan publishes
# no recipe: this is video_vae/full's loss at a tenth of its learning rate, and is untested on the released weights.
model:
  class_path: VideoVAE
  init_args:
    init_from: Wan-AI/Wan2.2-TI2V-5B-Diffusers
    discriminator:
      class_path: PatchDiscriminator
    freeze_encoder: true
    activation_checkpointing: true
    perceptual: lpips
    disc_start: 0
    disc_warmup: 1000
    disc_warmup_alone: true
    lr: 1e-5
    warmup_steps: 200
    total_steps: null
data:
  class_path: VideoDataModule
  init_args: {clip_frames: 17, height: 256, batch_size: 1, iters_per_epoch: 1000, val_fraction: 0.01}
trainer:
  max_steps: 20000
  precision: bf16-mixed
  val_check_interval: 1000
  check_val_every_n_epoch: null
