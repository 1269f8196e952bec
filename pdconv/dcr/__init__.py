"""Difference convolution reparameterisation (DCR): from branches and norms to operators."""
