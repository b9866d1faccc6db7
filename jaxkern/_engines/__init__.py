"""Ways to turn a formula into a kernel. They know no op."""
