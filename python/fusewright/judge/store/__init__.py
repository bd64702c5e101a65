"""The results database, and the ranking drawn from it."""
