"""The cells of a matrix that robust PCA reads line by line, on the host or on a GPU."""
