"""Gathers a checkpoint, and makes a `fit` go on from one as if it had never stopped.

In a checkpoint of format 1, `loops["hookspec"]` has these keys. docs/guarantees.md has the rest of the format.

- `progress`: The exact position, the work that is pending after the latest batch, and the distributed samplers' seed.
- `updates`, `update_pending`: The number of updates, and whether plateau schedulers have seen the latest.
- `validation_rows`: The loggers' step for single validation batches.
- `stop_requested`: Whether the program had asked to stop when a signal came.
- `callbacks`: Which saves and checks the built-in callbacks have made or are waiting for.
- `job`: The module's classes and plain hyperparameters, and whether the job was started with `"last"` and is over;
  the SLURM job and call that saved it.
- `switches`, `switches_at_train_start`, `added_parameters`, `replaces_optimizers`: What hooks have changed in the
  module, the trainer and the optimizers.
- `hook_failed`: The closing hook that had failed, if any.
- `log_marks`: How far each log had come.
- `bookmarks`: The random state and that of the loaders' parts, now and at each point that a replay passes; the number
  of pulls, and checksums of batches.
- `train_loader_state`: The state of each training loader that has one.
- `gradients`: One for each of the optimizers' parameters, or an empty list.
- `sharded_gradients`: In their place, from a sharded run: for each rank, its parts of them and those that it has yet
  to exchange.
- `epoch_sums`, `unsent_values`, `metric_objects`: Inside an epoch, its metrics so far; the state of torchmetrics
  objects.
- `callback_metrics`, `measured_after`: The latest values, and after how many batches each was measured, for plateau
  schedulers and monitors.
- `world_size`, `data_size`, `other_ranks`: From several ranks only: their number, that of the shares of the data, and
  the entries above for each rank after the first, with its `buffers` where they may differ. After a failure,
  `other_ranks` is missing.
- `gradient_order`, `buffers_due`: Likewise: how DDP lays out its buckets, and whether the next step begins by copying
  buffers.
"""
