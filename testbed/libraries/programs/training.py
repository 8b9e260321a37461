"""Libraries that run a training loop, or take a model elsewhere."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def _task() -> tuple[nn.Module, DataLoader]:
    data = TensorDataset(torch.randn(32, 8), torch.randn(32, 1))
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1)), DataLoader(data, 8)


def _weights(model: nn.Module) -> list[float]:
    return [each.norm().item() for each in model.parameters() if each.dim() > 1]


def check_accelerate(device: str) -> list[float]:
    from accelerate import Accelerator

    accelerator, (model, batches) = Accelerator(cpu=device == "cpu"), _task()
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), batches)
    for inputs, targets in batches:
        optimizer.zero_grad()
        accelerator.backward(loss := nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
    return [*accelerator.gather(loss.detach()).view(-1), *_weights(model)]


def check_lightning(device: str) -> list[float]:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            self.log("loss", loss := nn.functional.mse_loss(self.model(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model, batches = _task()
    trainer = lightning.Trainer(accelerator=device, max_epochs=2, gradient_clip_val=1)
    trainer.fit(module, batches)
    return [trainer.callback_metrics["loss"], *_weights(module)]


def check_fastai(device: str) -> list[float]:
    from fastai.basics import SGD, DataLoaders, Learner
    from fastai.callback import schedule  # noqa: F401 (it adds fit_one_cycle)

    model, batches = _task()
    loaders = DataLoaders.from_dsets(
        batches.dataset, batches.dataset, bs=8, shuffle=False, device=device, num_workers=0
    )
    learner = Learner(loaders, model, nn.functional.mse_loss, opt_func=SGD)
    learner.fit_one_cycle(2, 0.1)
    return [*learner.recorder.values[-1], *_weights(model)]


def check_keras(device: str) -> list[float]:
    import keras

    layers = keras.layers
    with keras.device(device):
        model = keras.Sequential([keras.Input((8, 3)), layers.Conv1D(4, 3), layers.LSTM(4), layers.Dense(1)])
        model.set_weights([np.random.randn(*each.shape) / 3 for each in model.get_weights()])
        model.compile("adam", "mse")
        record = model.fit(np.random.randn(16, 8, 3), np.random.randn(16), batch_size=8, epochs=2, shuffle=False)
    return record.history["loss"]


def check_geometric(device: str) -> list[float]:
    from torch_geometric import nn as layers
    from torch_geometric import utils

    edges, features, numbers = torch.randint(20, (2, 60)).to(device), torch.randn(20, 8).to(device), []
    matrix = utils.to_torch_csr_tensor(edges, size=20)
    for layer in (layers.GCNConv(8, 4), layers.GATConv(8, 4), layers.SAGEConv(8, 4)):
        for graph in (edges, matrix):
            (loss := layer.to(device)(features, graph).square().mean()).backward()
            numbers += [loss.item(), *(each.grad.norm() for each in layer.parameters())]
    return numbers


def check_baselines(device: str) -> list[float]:
    from stable_baselines3 import DQN

    model = DQN("MlpPolicy", "CartPole-v1", learning_starts=32, seed=0, device=device).learn(128)
    return _weights(model.q_net)


def check_gpytorch(device: str) -> list[float]:
    import gpytorch

    class Process(gpytorch.models.ExactGP):
        def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
            return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))

    x, noise = torch.linspace(0, 1, 40).to(device), gpytorch.likelihoods.GaussianLikelihood()
    model = Process(x, y := (6 * x).sin(), noise)
    model.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())
    optimizer = torch.optim.Adam(model.to(device).parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := -gpytorch.mlls.ExactMarginalLogLikelihood(noise, model)(model(x), y)).backward()
        optimizer.step()
    with torch.no_grad():
        prediction = model.eval()(x[:3] + 0.2)
    return [loss.item(), *prediction.mean, *prediction.variance]


def check_onnx(device: str) -> list[float]:
    import onnxruntime

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(2))
            self.attention, self.memory = nn.TransformerEncoderLayer(36, 2, 16), nn.LSTM(36, 3)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.memory(self.attention(self.image(x)))[0]

    x = torch.randn(1, 3, 8, 8)
    torch.onnx.export(Model().eval().to(device), (x.to(device),), "model.onnx", input_names=["x"], dynamo=False)
    return onnxruntime.InferenceSession("model.onnx").run(None, {"x": 2 * x.numpy()})[0].ravel().tolist()
