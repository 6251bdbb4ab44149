"""Closed-loop equilibria, stability margins and the region of attraction."""
