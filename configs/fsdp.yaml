# FSDP2: parameters, gradients and optimiser state are sharded over every device. On a CPU, add --trainer.devices 2.
trainer:
  strategy:
    class_path: litloom.lit_models.FSDP2Strategy
  devices: auto
