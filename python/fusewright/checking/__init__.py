"""Measures a model's accuracy and its time against eager's."""
