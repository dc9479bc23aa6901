"""Facts about nodes, verdicts on them, and which may work."""
