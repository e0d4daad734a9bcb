# After world/full: Muon for the blocks' matrices, at WorldPlay's rate. Under FSDP2 it gathers them once more an update.
model:
  init_args: {muon_lr: 1e-5}
