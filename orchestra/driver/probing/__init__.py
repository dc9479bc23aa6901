"""The parts of `probe`: label tables, and the classifier."""
