"""`make accept-gpu`: whether Orchestra works on this machine's GPU, and how fast."""
