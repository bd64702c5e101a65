"""The judge as tools for a language model, and a search loop. See docs/agents.md."""
