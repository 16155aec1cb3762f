"""jaxsample's sampling functions and `MarkovChain`, for torch tensors."""
