"""What a checkpoint holds, and how it gets to a file and back."""
