"""Clustering, and the kernel forms of PCA, k-means, CCA and ICA, as pure functions."""
