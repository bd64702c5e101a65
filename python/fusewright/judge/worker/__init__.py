"""A candidate's confined process, and the judge's connection to it."""
