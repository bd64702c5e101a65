"""The `fusewright` command."""
