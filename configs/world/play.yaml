# The interactive model that `litloom demo` trains. It generates one latent frame per step, so keys act at once.
model:
  class_path: WorldModel
  init_args:
    network:
      class_path: WorldTransformer
      init_args: {num_layers: 4, attention_head_dim: 32, ffn_dim: 512, patch_size: 8, prope: false}
    chunk_latent_num: 1
    memory_window_size: 1
    memory_noise: [0, 0.2]
    layerwise: true
    lone_first_frame: true
    prediction: clean
    sigma_distribution: logit_normal
    sampling_steps: 4
    sampling_shift: 3
    lr: 2e-3
    muon_lr: 1e-2
    betas: [0.9, 0.95]
    warmup_steps: 20
    total_steps: null
    min_lr_ratio: 0.01
data:
  class_path: LatentDataModule
  init_args: {clip_frames: 3, batch_size: 120, room_episodes: 1000}
trainer:
  max_steps: 2000
  val_check_interval: 1000
  check_val_every_n_epoch: null
  log_every_n_steps: 20
