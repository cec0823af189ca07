"""From a user's loaders to batches on the device."""
