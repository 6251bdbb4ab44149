"""Linear systems, their connections, and conversions into them."""
