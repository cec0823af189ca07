"""What runs in a watched process before its program does."""
