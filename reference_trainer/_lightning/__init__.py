"""What makes programs that were written for Lightning find their way here."""
