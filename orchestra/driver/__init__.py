"""A file for each verb. What the verbs stand on is in the packages beside them."""
