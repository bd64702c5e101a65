"""Holds `fuse` to eager on PyTorch's own OpInfo and ModuleInfo databases."""
