"""A run's results, and the forms that they are shown and stored in."""
