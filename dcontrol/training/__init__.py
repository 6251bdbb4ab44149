"""Training through rollouts."""
