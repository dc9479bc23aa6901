"""The fault policy: watching a group of workers, naming what ended it, and going on."""
