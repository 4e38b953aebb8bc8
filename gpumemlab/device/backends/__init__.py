"""What lies beneath the handle: CUDA, or the simulator."""
