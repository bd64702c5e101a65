"""Judges folders of candidates, on one process or many."""
