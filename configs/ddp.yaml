# Data parallel on every device of the machine. On a CPU, add --trainer.devices 2.
trainer:
  strategy: ddp
  devices: auto
