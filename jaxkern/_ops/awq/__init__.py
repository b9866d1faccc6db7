"""Dequantisation of 4-bit AWQ weights."""
