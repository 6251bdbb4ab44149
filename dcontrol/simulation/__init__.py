"""The closed-loop step, rollouts and evaluation."""
