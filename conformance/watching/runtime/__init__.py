"""What sensors and integrations stand on: safe wrappers, the run's position, spans, and looking without touching."""
