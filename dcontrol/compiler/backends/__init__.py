"""What runs a graph, or writes it out."""
