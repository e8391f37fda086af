"""The layers that families are made of. Each owns its weights, its cache and its forward pass."""
