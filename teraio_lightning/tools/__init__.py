"""What works without training: the `teraio` command, estimates, the doctor and export."""
