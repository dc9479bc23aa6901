"""What a worker does. It needs only `torch.distributed`, and no Ray."""
