# Fine-tunes a 23M encoder, on two cores. Add --data.path.
seed_everything: 42
model:
  class_path: RiskDetector
  init_args:
    model_name: sentence-transformers/all-MiniLM-L6-v2
    dropout: 0.1
    lr: 1.5e-4
    head_lr_scale: 10
    warmup_steps: 50
    total_steps: null
data:
  class_path: DialogueDataModule
trainer:
  max_epochs: 3
  log_every_n_steps: 10
checkpoint:
  monitor: val/macro_f1
  mode: max
