"""What every op shares: backends, transformations, sharding and kernel building blocks."""
