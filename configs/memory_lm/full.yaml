# LMCODE's example model and recipe, for a GPU. Add --data.path.
model:
  class_path: MemoryLM
  init_args:
    network:
      class_path: MemoryTransformer
      init_args:
        vocab_size: 50257
        hidden_size: 256
        num_layers: 4
        short_term_memory_size: 256
        long_term_memory_slots: 1000
        window: 128
    tokenizer: openai-community/gpt2
    replay_capacity: 10000
    lr: 1e-4
    warmup_steps: 1000
    total_steps: null
data:
  class_path: TextDataModule
  init_args: {batch_size: 32, val_fraction: 0.01}
trainer:
  max_steps: 10000
  precision: bf16-mixed
  val_check_interval: 500
  check_val_every_n_epoch: null
