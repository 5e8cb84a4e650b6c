"""The VAE: how it is built, and the ways in which workers share its work."""
