"""Runs a formula on every element of many arrays, in one launch. Start at `kernel.map_chunks`."""
