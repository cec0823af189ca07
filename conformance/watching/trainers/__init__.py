"""What the watcher knows of each trainer. These modules are handed their library, and never import it."""
