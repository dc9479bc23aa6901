"""An attempt at training, the names of faults, and the response to each."""
