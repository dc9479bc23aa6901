"""What a user writes against. Importing it does not import torch."""
