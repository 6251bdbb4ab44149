"""A latent LQR from logged inputs, outputs and costs, with no model of the plant.

The latent state is learned by predicting costs several steps ahead, and never outputs (Tian, Zhang,
Tedrake and Sra, 2023). One step would show only the range of Q.
"""
