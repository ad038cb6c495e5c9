"""The algorithms of clustering, and of the kernel forms of PCA, CCA and ICA."""
