# A 125M encoder, for a GPU. Add --data.path.
seed_everything: 42
model:
  class_path: RiskDetector
  init_args: {model_name: FacebookAI/roberta-base, max_tokens: 256, freeze_embeddings: false, dropout: 0.1, lr: 2e-5, head_lr_scale: 10, warmup_steps: 100, total_steps: null}
data:
  class_path: DialogueDataModule
trainer:
  max_epochs: 5
  precision: bf16-mixed
checkpoint: {monitor: val/macro_f1, mode: max}
