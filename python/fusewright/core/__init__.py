"""What every other package builds on: sizes, layouts, graph nodes, errors and task files."""
