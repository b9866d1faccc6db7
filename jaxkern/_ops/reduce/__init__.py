"""Argmax, and sums along rows and down columns."""
