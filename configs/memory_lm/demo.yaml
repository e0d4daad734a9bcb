# Trains from scratch, in about a minute, to recall key-value pairs shown 16 windows earlier.
# With --data.path it is a byte-level language model.
model:
  class_path: MemoryLM
  init_args:
    network:
      class_path: MemoryTransformer
      init_args: {long_term_memory_slots: 4096}
    private_documents: true # Other documents pair the same keys with other values.
    importance_interval: 1
    memory_consolidation_interval: 100
    lr: 3e-3
    total_steps: null
data:
  class_path: TextDataModule
  init_args: {batch_size: 8, recall_documents: 16}
trainer:
  max_steps: 400
  val_check_interval: 200
  check_val_every_n_epoch: null
  log_every_n_steps: 10
