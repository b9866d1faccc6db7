"""What makes a kernel a JAX op: the choice of backend, derivatives, vmap, sharding and argument checks."""
