"""The norm of all gradients together, for clipping and for skipping bad steps."""
