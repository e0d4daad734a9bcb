# Trains the MiniLM encoder for one epoch on synthetic conversations, in a minute on two cores.
# For real conversations, use detector/minilm.
seed_everything: 42
model:
  class_path: RiskDetector
  init_args: {model_name: sentence-transformers/all-MiniLM-L6-v2, lr: 2e-4, head_lr_scale: 30, warmup_steps: 5, total_steps: null}
data:
  class_path: DialogueDataModule
  init_args: {batch_size: 16}
trainer:
  max_epochs: 1
  log_every_n_steps: 2
checkpoint: {monitor: val/macro_f1, mode: max}
