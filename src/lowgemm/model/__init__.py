"""Plain descriptions of arrays, problems, stages and kernels. Nothing here multiplies."""
