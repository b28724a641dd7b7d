"""Robust PCA: `robust_pca`, `RobustPCA`, cleaning a table, and the background of a clip."""
