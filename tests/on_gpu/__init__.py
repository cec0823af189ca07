"""The evidence that needs a CUDA card, gathered by `python -m tests.on_gpu`. See docs/devices.md.

The command first names every dependency that is missing. Then each part runs in a process of its own, and one that
fails or hangs does not stop the rest. A part has `passed` only if all of it ran. With skips it is `partly run` or
`skipped`, and the summary, which is headed by the card's name, gives the reasons. What has to hold:

- `devices`: Training agrees with the CPU, and real streams never mix batches up.
- `resume`: With dropout on the card, a run that resumes from any batch is bit-equal.
- `16-mixed`: Weights, loss scale and schedule equal those of a loop written in torch, through an overflow.
- `stats`: The logged memory follows a known tensor. With `nvidia-ml-py`, NVML's figures are in their stated units.
- `timing`: Each hook's row in the profile is within 10% of the time of its kernels, as the host's clock measured
  them.
- `no-sync`: A long kernel is still running after four steps that log, also with the profiler and under `watch`.
- `watch`: `watch` traces NaN weights to their step and input, finds a mistake through a reentrant checkpoint and in a
  step that autograd's thread takes, and leaves the capture and the replays of a CUDA graph alone.
- `nccl`: The code for several ranks trains, resumes and fails cleanly on a group of one. That shows nothing about two
  cards.
- `sharding`: FSDP2 and tensor parallelism train, save and resume on a group of one, also from the meta device and
  with offloading.
- `overlap`: `overlap_transfer=True` is over 1.1 times as fast, with a transfer as heavy as the step.
- `suite`: Every check of the conformance suite, except those that need two ranks.
"""
