# A smoke test that takes seconds on a CPU. It runs every part, but learns little.
model:
  class_path: WorldModel
  init_args:
    network:
      class_path: WorldTransformer
      init_args: {num_attention_heads: 2, ffn_dim: 64, patch_size: 4}
    chunk_latent_num: 2
    memory_window_size: 2
    layerwise: true
    prediction: clean
    sampling_steps: 2
    lr: 3e-3
    warmup_steps: 2
data:
  class_path: LatentDataModule
  init_args: {room_episodes: 8}
trainer:
  max_steps: 40
  val_check_interval: 20
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint:
  every_n_steps: 10
