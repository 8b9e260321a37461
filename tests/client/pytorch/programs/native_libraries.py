"""Holds torchvision's operators and bitsandbytes on "cuda" to the same calls on the CPU. It prints what it saw."""

import copy
import json
import sys

import bitsandbytes as bnb
import torch
from torch.testing import assert_close
from torchvision import ops

import neargpu

torch.manual_seed(0)
BOXES = torch.tensor([[0, 0, 0, 4, 4], [1, 0, 0, 4, 5], [0, 5, 5, 8, 8.0]])
IMAGES, OFFSETS, WEIGHT = torch.randn(2, 4, 9, 9), torch.randn(2, 18, 7, 7), torch.randn(3, 4, 3, 3)


def vision(device):
    images, offsets, weight = (each.to(device, copy=True).requires_grad_() for each in (IMAGES, OFFSETS, WEIGHT))
    boxes, pools = BOXES.to(device), (ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool)
    results = [*(pool(images, boxes, 2) for pool in pools), ops.deform_conv2d(images, offsets, weight)]
    sum(result.sin().sum() for result in results).backward()
    kept = [ops.nms(boxes[:, 1:], boxes.new_tensor([0.9, 0.8, 0.7]), overlap) for overlap in (0.5, 0.9)]
    return [each.cpu() for each in (*results, images.grad, offsets.grad, weight.grad, *kept)]


def refusal(work):
    try:
        work().cpu()
    except neargpu.Error as error:
        return str(error)


def quantized(kind, device, **options):
    torch.manual_seed(1)
    layer, x = kind(128, 64, **options), torch.randn(2, 128).to(device).requires_grad_()
    layer.load_state_dict(torch.nn.Linear(128, 64).state_dict())
    layer.to(device)(x).square().sum().backward()
    return layer(x).detach().cpu(), x.grad.cpu(), layer.weight.dtype, layer.weight.device.type


def trained(kind, layer):
    optimizer = kind(layer.parameters(), lr=0.01)
    for _ in range(3):
        layer(torch.ones(2, 512, device=layer.weight.device)).square().sum().backward()
        optimizer.step()
    return layer.weight.detach().cpu(), optimizer.state[layer.weight]["state1"].dtype


assert_close(vision("cuda"), vision("cpu"))
with torch.autocast("cuda", torch.float16):
    half = ops.roi_align(IMAGES.cuda().half(), BOXES.cuda(), 2)
assert_close(half.cpu(), ops.roi_align(IMAGES.half().float(), BOXES, 2).half())
seen = {}
if sys.argv[1] == "guarded":  # the lender's own check, since some kernels would read past the images
    seen["stray"] = refusal(lambda: ops.roi_align(IMAGES[:1].cuda(), BOXES.cuda(), 2))

*found, seen["packed"], place = quantized(bnb.nn.LinearNF4, "cuda")
assert place == "cuda"
assert_close(found, [*quantized(bnb.nn.LinearNF4, "cpu")[:2]], rtol=1e-2, atol=1e-2)
*found, seen["eight"], _ = quantized(bnb.nn.Linear8bitLt, "cuda", has_fp16_weights=False)
assert_close(found, [*quantized(bnb.nn.Linear8bitLt, "cpu", has_fp16_weights=False)[:2]], rtol=3e-2, atol=3e-2)
large = torch.nn.Linear(512, 256)
found, seen["state"] = trained(bnb.optim.PagedAdamW8bit, copy.deepcopy(large).cuda())
assert_close(found, trained(bnb.optim.AdamW8bit, large)[0], rtol=1e-3, atol=1e-3)
seen["pointer"] = refusal(lambda: bnb.functional.get_ptr(half))
seen["here"] = sorted(each.name for each in neargpu.report().local_operators)
print(json.dumps(seen, default=str))
