"""A batch of episodes as one kernel, with its derivatives."""
