"""A graph as C99 in float32."""
