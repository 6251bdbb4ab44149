"""Policies as C source files."""
