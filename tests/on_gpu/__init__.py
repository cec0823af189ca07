"""The evidence that needs a CUDA card, gathered by `python -m tests.on_gpu`. See docs/devices.md."""
