"""A jaxpr in canonical form, and what is known of its values. Start at `graph.Graph`."""
