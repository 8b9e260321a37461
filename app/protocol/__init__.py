"""What crosses between machines, or between a node and its worker. No I/O."""
