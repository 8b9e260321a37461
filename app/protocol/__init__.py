"""What the two sides say to each other: messages, framing, pairing, limits and errors. No I/O."""
