"""Watches the model's Python code run: guards what it reads, and notes what it writes."""
