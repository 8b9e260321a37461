"""Trains a small network to paint the picture on the left. It is plain PyTorch, and knows nothing of NearGPU."""

import sys
import time

import torch
from picture import show
from torch import nn

SIDE, BATCH, STEPS_A_PICTURE = 256, 2048, 20


def flower(points: torch.Tensor) -> torch.Tensor:
    distance, angle = points.norm(dim=1), torch.atan2(points[:, 0], points[:, 1])
    petal = (distance < 0.6 + 0.3 * torch.cos(6 * angle)).float()[:, None]
    heart = (distance < 0.2).float()[:, None]
    sky, pink, gold = torch.tensor([[0.1, 0.4, 0.8], [0.95, 0.5, 0.6], [1.0, 0.75, 0.3]])
    return sky.lerp(pink * (0.8 + 0.2 * torch.cos(30 * distance))[:, None], petal).lerp(gold, heart)


def main(seconds: float = 15) -> None:
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE)] * 2)
    wanted = flower(points)
    angles = points @ (4 * torch.randn(2, 32))
    inputs, targets = torch.cat([angles.sin(), angles.cos()], 1).cuda(), wanted.cuda()
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3)).cuda()
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    print(f"Training for {seconds:.0f} s, on {torch.cuda.get_device_name()}.")
    started, steps = time.monotonic(), 0
    while time.monotonic() - started < seconds or not steps:
        for _ in range(STEPS_A_PICTURE):
            batch = torch.randint(len(points), (BATCH,), device="cuda")
            optimizer.zero_grad()
            (loss := (network(inputs[batch]) - targets[batch]).square().mean()).backward()
            optimizer.step()
        steps += STEPS_A_PICTURE
        with torch.no_grad():
            painted = network(inputs).clamp(0, 1).cpu()
        show(255 * torch.cat([each.view(SIDE, SIDE, 3) for each in (wanted, painted)], 1).numpy())
        print(f"\rAfter {steps:,} steps its error is {loss.item():.5f}.", end="")
    print()


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
