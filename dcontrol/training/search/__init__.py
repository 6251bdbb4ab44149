"""The search over several candidates, each of which descends the same losses."""
