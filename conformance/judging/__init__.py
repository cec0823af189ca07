"""What checks are written with: the judge, and expectations worked out from a scenario alone."""
