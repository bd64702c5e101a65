"""Decides whether a candidate is right."""
