"""Runs a formula on each tile of a matmul, before the tile leaves the chip. Start at `kernel.map_product`."""
