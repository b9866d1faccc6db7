"""Matmuls of rows in groups, each group by its own matrix, as in a mixture of experts."""
