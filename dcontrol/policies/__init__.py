"""Policies: the latent LQR and its encoders, a neural baseline, PID and the derivative branch."""
