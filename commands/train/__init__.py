"""`fit`, `validate`, `test` and `predict`: LightningCLI, with presets, a run folder and plain errors."""
