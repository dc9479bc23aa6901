"""Fine-tuning: a task from labels, a head on a saved model, and its score."""
