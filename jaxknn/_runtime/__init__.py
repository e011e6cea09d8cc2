"""What turns a kernel into a JAX primitive, and what a geometry must offer for that."""
