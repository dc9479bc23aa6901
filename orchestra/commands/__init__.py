"""A file for each verb, which reads as that verb's steps in order."""
