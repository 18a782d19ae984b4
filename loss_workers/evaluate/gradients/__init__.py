"""The sources of a sample's gradients: autograd, the user's own, and estimates from values."""
