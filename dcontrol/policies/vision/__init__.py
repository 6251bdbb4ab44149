"""Control from pictures."""
