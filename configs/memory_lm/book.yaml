# A kNN-LM: a frozen distilgpt2 that stores every token it reads. Fitting tunes the weight given to that memory, on
# the first 65,000 tokens of a long text. Add --data.path.
model:
  class_path: KNNLM
  init_args:
    network:
      class_path: FrozenLM
data:
  class_path: TextDataModule
  init_args: {batch_size: 1, shuffle: true, max_train_windows: 2}
trainer:
  max_steps: 40
  val_check_interval: 40
  check_val_every_n_epoch: null
  limit_val_batches: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
