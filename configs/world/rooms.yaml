# Remembers the places it visits in rooms it was not trained on. Needs a cache made with video_vae/rooms and --rooms.
# It warps remembered frames into the new view, and generates what none of them shows.
model:
  class_path: WorldModel
  init_args:
    network:
      class_path: WarpingNetwork
    chunk_latent_num: 1
    lone_first_frame: true
    memory_selection: coverage
    recent_chunks: 1
    overlap_radius: 1.3
    max_memory_frames: 96
    prediction: clean
    sigma_distribution: logit_normal
    sigma_per_chunk: true
    sigma_shift: 2.5
    memory_noise: [0.03, 0.35]
    huber_delta: 0.25
    sampling_steps: 8
    sampling_shift: 3
    val_rollout_clips: 0 # PSNR favours blur over a plausible invented wall, so val/loss selects best.ckpt.
    lr: 5e-3
    muon_lr: 1.5e-2
    betas: [0.9, 0.95]
    warmup_steps: 20
    total_steps: null
    min_lr_ratio: 0.01
data:
  class_path: LatentDataModule
  init_args:
    clip_frames: 4
    max_frame_skip: 9
    batch_size: 16
    from_episode_start: true
    rooms: true
    room_episodes: 200
    val_fraction: 0.02
    test_fraction: 0.03
trainer:
  max_steps: 5000
  val_check_interval: 1000
  check_val_every_n_epoch: null
  log_every_n_steps: 20
