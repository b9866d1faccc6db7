"""The card, the launch of a Mosaic GPU kernel, register layouts and inline code."""
