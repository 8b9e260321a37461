"""`python run.py FILE NAME DEVICE` runs one check, and writes its numbers to numbers.json.

No check draws random numbers on the device, whose stream is not the CPU's. Weights are made on the CPU.
"""

import json
import random
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

file, name, device = sys.argv[1:]
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(0)
numbers = getattr(import_module(file), f"check_{name}")(device)
Path("numbers.json").write_text(json.dumps([float(each) for each in numbers]))
