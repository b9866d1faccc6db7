"""`accelerate` and `explain`, which read a traced program."""
