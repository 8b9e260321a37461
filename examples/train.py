"""Trains a small network to tell rings from discs. It needs only PyTorch, and knows nothing of NearGPU.

neargpu run examples/train.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def pictures(count: int) -> TensorDataset:
    labels = torch.randint(2, (count,))
    grid = torch.stack(torch.meshgrid(*[torch.linspace(-1, 1, 16)] * 2, indexing="ij"))
    distance = (grid - torch.rand(count, 2, 1, 1) * 0.6 + 0.3).norm(dim=1, keepdim=True)
    shapes = (distance < 0.6) & (distance >= 0.35 * labels.view(-1, 1, 1, 1))
    return TensorDataset(shapes + 0.5 * torch.randn(count, 1, 16, 16), labels)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    loader = DataLoader(pictures(2048), 64, shuffle=True, num_workers=1, pin_memory=device == "cuda")
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 7 * 7, 2)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(3):
        right = torch.zeros((), device=device)  # summed on the device, so that no step has to wait
        for images, labels in loader:
            images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            scores = model(images)
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            right += (scores.argmax(dim=1) == labels).sum()
        print(f"Epoch {epoch + 1}: {right.item() / 2048:.1%} right")


if __name__ == "__main__":
    main()
