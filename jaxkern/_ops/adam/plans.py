"""The launch shape of Adam's step, fitted on an H100."""

CHUNK = 1024  # The elements that one block takes of a leaf.
