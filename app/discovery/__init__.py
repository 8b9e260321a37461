"""Finding neighbours: mDNS and typed addresses give hints, and our own probes say who is really there."""
