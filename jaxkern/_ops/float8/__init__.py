"""Matmuls in fp8, which `accelerate` places. They have no public function."""
