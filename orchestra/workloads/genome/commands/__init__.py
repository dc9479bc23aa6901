"""`orchestra genome COMMAND`: a module for each."""
