"""What a piece of the graph computes: a contraction, a formula of rows, a rotation or an activation."""
