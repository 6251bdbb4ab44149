"""Linear systems: state space, Riccati and Lyapunov equations, spectra, frequency response."""
