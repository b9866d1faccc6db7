"""Matmuls with low-rank adapters. Only `accelerate` calls them."""
