"""From a checked call to a backend: planning, the kernels on offer, and the route to take."""
