"""One file for each thing that `accelerate` looks for. `rule.py` says what a rule is, and `order.py` lists them."""
