"""Controllers that solve an optimal control problem at each sample."""
