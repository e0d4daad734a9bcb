# Runs in seconds on a CPU: a short recall task that exercises every part of the memory.
model:
  class_path: MemoryLM
  init_args:
    network:
      class_path: MemoryTransformer
      init_args: {hidden_size: 32, num_heads: 2, short_term_memory_size: 16, long_term_memory_slots: 256, window: 32}
    private_documents: true
    importance_decay: 0.6 # At 0.95, finished documents would crowd new ones out of so small a bank.
    importance_interval: 2
    memory_consolidation_interval: 10
    replay_capacity: 16
    lr: 3e-3
    warmup_steps: 2
data:
  class_path: TextDataModule
  init_args: {batch_size: 4, recall_distance: 2, recall_documents: 4}
trainer:
  max_steps: 40
  val_check_interval: 20
  check_val_every_n_epoch: null
  log_every_n_steps: 1
checkpoint:
  every_n_steps: 10
