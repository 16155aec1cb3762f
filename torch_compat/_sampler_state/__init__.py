"""What decides the items of one pass over a sampler: its seed, epoch, shard and saved state."""
