"""One file for each thing that `accelerate` looks for. Each has a `rewrite(graph, node)`, tried on every node."""
