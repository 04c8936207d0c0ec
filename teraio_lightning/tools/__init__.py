"""The `teraio` command: `run`, estimates, the doctor and export."""
