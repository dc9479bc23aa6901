"""Fixed-length rows in Arrow files: their format, making, order and loading."""
