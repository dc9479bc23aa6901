"""The verbs, a file each, and the supervisor that keeps a run going."""
