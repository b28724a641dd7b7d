"""What is known about the matrix, and the passes over it that solvers ask for, on each device."""
