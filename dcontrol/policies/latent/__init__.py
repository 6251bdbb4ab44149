"""The latent LQR: its encoders, its model, and the coordinates in which it is trained."""
