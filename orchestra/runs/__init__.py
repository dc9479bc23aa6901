"""A run's directory: its record, journals, checkpoints and summary."""
