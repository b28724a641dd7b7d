"""What is known about the matrix, and the passes over it that methods ask for."""
