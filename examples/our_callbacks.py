"""`Checkpointer` on a module of your own: safe saves, retention, and a save on SIGTERM. Run it again to resume."""

from pathlib import Path

from lightning.pytorch import Trainer
from your_module import Line, Regression

from litloom.callbacks import Checkpointer

last = Path("runs/regression/checkpoints/last.ckpt")
saver = Checkpointer(every_n_steps=25, every_n_minutes=10, keep_last=2)
trainer = Trainer(default_root_dir="runs/regression", max_epochs=2, callbacks=[saver], logger=False)
ckpt_path = last if last.exists() else None
trainer.fit(Regression(), datamodule=Line(), ckpt_path=ckpt_path)
