"""Every format, opened as one kind of `Matrix`."""
