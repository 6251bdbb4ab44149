"""A latent LQR from logged inputs, outputs and costs, with no model of the plant."""
