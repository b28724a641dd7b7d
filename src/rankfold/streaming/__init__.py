"""PCA of a stream: `StreamingPCA`, and the tracker under it and under `rankfold track`."""
