"""Several processes, on `torch.distributed`. Only `layout` is imported by a program that has one."""
