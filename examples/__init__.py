"""Programs that use jaxkern."""
