"""Roots, least squares and stochastic gradient descent."""
