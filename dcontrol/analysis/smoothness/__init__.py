"""What a Jacobian at the equilibrium cannot show: kinks, jumps, dead zones and quantisers."""
