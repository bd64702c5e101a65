"""Runs a model on fake tensors, and records what it does as a graph."""
