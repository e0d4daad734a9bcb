# Adds a memory to a frozen distilgpt2. Trains 13 parameters, in minutes on two cores. Add --data.path.
model:
  class_path: MemoryLM
  init_args:
    network:
      class_path: PretrainedWithMemory
    kernel: power
    scale: 4
    importance_interval: 1
    memory_sample_ratio: 0 # A frozen model cannot forget, so it needs no replay.
    lr: 0.03
    betas: [0.8, 0.99]
    warmup_steps: 2
    total_steps: null
data:
  class_path: TextDataModule
  init_args: {batch_size: 2, val_fraction: 0.005}
trainer:
  max_steps: 120
  val_check_interval: 120
  check_val_every_n_epoch: null
  log_every_n_steps: 2
