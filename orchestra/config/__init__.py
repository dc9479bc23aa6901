"""Typed settings, recipes, and how they are merged. Nothing here imports torch."""
