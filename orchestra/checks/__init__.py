"""What a node must be able to do, and whether it can. Nothing here knows about Ray."""
