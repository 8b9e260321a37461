"""`neargpu selftest`: lends a device to this machine, and holds the lease against direct use and against the CPU."""
