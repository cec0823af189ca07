"""A module whose weights are shared out among the ranks. Importing these files imports torch's FSDP, which is slow."""
