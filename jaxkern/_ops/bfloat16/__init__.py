"""A float32 matmul on bfloat16 operands, which `accelerate` places. It has no public function."""
