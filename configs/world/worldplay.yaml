# WorldPlay's recipe (arXiv 2512.14614) on Wan2.2-TI2V-5B: camera and action control, and memory retrieved by view.
# It needs a cache of posed video, made by Wan2.2's VAE in clip mode. Add --config fsdp and --data.path.
# docs/wan.md gives the source of each setting.
model:
  class_path: WorldModel
  init_args:
    init_from: Wan-AI/Wan2.2-TI2V-5B-Diffusers
    network:
      class_path: WorldTransformer
      init_args:
        num_layers: 30
        num_attention_heads: 24
        attention_head_dim: 128
        ffn_dim: 14336
        freq_dim: 256
        label_embedding: sinusoid
        text_tokens: 512
        in_channels: 48
        text_dim: 4096
    activation_checkpointing: true
    memory_selection: overlap
    recent_chunks: 3
    memory_noise: [0.016, 0.5]
    clean_timestep: 14
    lr: 1e-5
    muon_lr: 1e-5
    weight_decay: 1e-4
    sigma_distribution: logit_normal
    sigma_shift: 3
    sigma_per_chunk: true
    caption_dropout: 0.1
    guidance: 6
data:
  class_path: LatentDataModule
  # A causal VAE's rollouts are scored only from an episode's start.
  init_args: {clip_frames: 40, batch_size: 4, num_workers: 4, val_fraction: 0.01, from_episode_start: true}
trainer:
  max_steps: 100000
  precision: bf16-mixed
  val_check_interval: 1000
  check_val_every_n_epoch: null
checkpoint:
  every_n_steps: 1000
  keep_last: 2
  sharded: true
