"""The Lightning strategies, with their checkpoints and sharding."""
