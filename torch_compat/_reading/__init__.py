"""From a place in an order to the indices and batches that a loader gets."""
