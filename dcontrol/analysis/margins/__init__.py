"""The verdict on a loop, and its gain, phase, delay and disk margins."""
