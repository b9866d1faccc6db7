"""Runs a formula on each tile of a matrix product, before the tile leaves the chip. Start at `kernel.map_product`."""
