"""Lets a SLURM job put itself back into the queue, and go on where it was when it is started again."""
