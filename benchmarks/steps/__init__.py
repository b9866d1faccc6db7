"""Whole train steps: their speed, their start-up and their losses."""
