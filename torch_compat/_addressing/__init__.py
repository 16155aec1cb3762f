"""Which items a pass holds: its seed, its epoch, its shard, and their saved form."""
