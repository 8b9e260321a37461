"""Icons and style sheets."""
