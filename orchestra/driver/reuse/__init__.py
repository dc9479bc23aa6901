"""A saved model put to use: evaluated, embedding new input, or described for export."""
