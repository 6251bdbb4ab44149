"""Frequency responses, with their peaks and crossings."""
