# FSDP2: parameters, gradients and optimiser state are sharded over every device. On a CPU, add --trainer.devices 2.
trainer:
  strategy: fsdp
  devices: auto
