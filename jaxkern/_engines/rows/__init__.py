"""Runs a formula on every tile of an array's rows. Start at `kernel.map_rows`."""
