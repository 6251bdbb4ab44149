"""Plants, tasks and the policy interface."""
