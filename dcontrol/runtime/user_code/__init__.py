"""Hold users' functions as they were when they were given."""
