"""The attention engine: kernels that keep a tile of one sequence and stream the visible tiles of the other."""
