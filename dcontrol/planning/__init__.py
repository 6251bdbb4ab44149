"""Trajectory optimisers."""
