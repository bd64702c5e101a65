"""Turns a call into a plan, and runs it with PyTorch as the host."""
