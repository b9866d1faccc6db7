"""The launch shape of the gradients' norm, fitted on an H100."""

CHUNK = 8192  # The elements that one block takes of a leaf.
