"""Clustering, and the kernel forms of PCA, k-means, CCA and ICA, as pure functions.

Each takes rows that may be padded, with a weight or a mask that is 0 on the padding.
"""
