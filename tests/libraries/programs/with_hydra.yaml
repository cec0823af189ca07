model:
  _target_: line.Line
  rate: 0.05
  optimizer: {_target_: torch.optim.Adam, _partial_: true, betas: [0.8, 0.9]}
data: {_target_: line.Points, workers: 1}
trainer:
  _target_: lightning.pytorch.trainer.Trainer
  accelerator: cpu
  max_epochs: 1
  logger: {_target_: lightning.pytorch.loggers.csv_logs.CSVLogger, save_dir: logs}
  callbacks:
    - {_target_: lightning.pytorch.callbacks.ModelCheckpoint, dirpath: checkpoints, monitor: val_loss, save_last: true}
    - {_target_: lightning.pytorch.callbacks.RichModelSummary, max_depth: -1}
    - {_target_: lightning.pytorch.callbacks.RichProgressBar}
