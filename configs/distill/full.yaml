# Distils a model of world/worldplay or world/full to four steps, on 80 GB GPUs. Add --config fsdp, --model.teacher, and
# the teacher's cache as --data.path. docs/distillation.md gives the source of each setting.
model:
  class_path: WorldDistiller
  init_args:
    rollout_chunks: 4
    activation_checkpointing: true
data:
  class_path: LatentDataModule
  # A causal VAE's rollouts are scored only from an episode's start.
  init_args: {clip_frames: 40, batch_size: 8, num_workers: 4, val_fraction: 0.01, from_episode_start: true}
trainer:
  max_steps: 3600
  precision: bf16-mixed
  val_check_interval: 200
  check_val_every_n_epoch: null
checkpoint:
  every_n_steps: 200
  sharded: true
