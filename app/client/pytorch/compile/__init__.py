"""Serves `torch.compile`: records a graph's calls once, and replays them as one."""
