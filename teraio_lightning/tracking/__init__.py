"""Which storages exist, and what is known of each."""
