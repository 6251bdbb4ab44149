"""A graph as machine code, through llvmlite."""
