"""The step of any optax transformation: unscaling, clipping, skipping, wrappers. Start at `protocol.py`."""
