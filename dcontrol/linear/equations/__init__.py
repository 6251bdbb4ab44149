"""Riccati and Lyapunov equations."""
