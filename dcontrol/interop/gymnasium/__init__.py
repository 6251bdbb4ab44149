"""Tasks as Gymnasium environments, and learning from those."""
