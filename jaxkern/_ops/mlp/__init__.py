"""MLPs whose activation runs in the epilogues of their products."""
