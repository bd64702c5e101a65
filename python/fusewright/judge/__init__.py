"""The judge: is a kernel right, and is it faster? See docs/judge.md."""
