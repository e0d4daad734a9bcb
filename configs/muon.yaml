# Add after world/full to train the blocks' matrices with Muon, at WorldPlay's learning rate.
# Under FSDP2 this costs one more gather of each matrix per update.
model:
  init_args: {muon_lr: 1e-5}
