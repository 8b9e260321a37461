"""Identity, pairings and settings: versioned files, written atomically, that only their owner can read."""
