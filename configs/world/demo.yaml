# Trains in minutes on two CPU cores. A clip holds the conditioning frame and two chunks, so that training also sees
# a whole chunk as context. With only one chunk, rollouts fall apart after the first.
model:
  class_path: WorldModel
  init_args:
    network:
      class_path: WorldTransformer
      init_args: {num_layers: 4, attention_head_dim: 32, ffn_dim: 512, patch_size: 8, prope: false}
    memory_window_size: 1
    lone_first_frame: true
    layerwise: true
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
  init_args: {clip_frames: 9, batch_size: null, room_episodes: 1000}
trainer:
  max_steps: 1600
  val_check_interval: 400
  check_val_every_n_epoch: null
  log_every_n_steps: 20
