"""Moving data between torch and JAX, and running JAX inside a torch process."""
