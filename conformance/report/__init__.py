"""The forms in which a run's results are shown and stored, and the user's list of known failures."""
