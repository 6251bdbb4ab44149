"""Other libraries' objects, to and from ours."""
