"""Times whole steps (`python -m benchmarks.steps`) and single ops (`python -m benchmarks.ops`)."""
