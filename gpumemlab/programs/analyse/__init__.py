"""What a trace or a PyTorch snapshot costs, and why."""
