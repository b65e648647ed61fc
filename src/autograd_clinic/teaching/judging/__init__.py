"""Runs a training program, and judges its gradients and memory. For `compare` and `check`."""
