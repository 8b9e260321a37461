"""Libraries for images."""

from pathlib import Path

import numpy as np
import torch


def _pictures(folder: Path, count: int) -> None:
    from PIL import Image

    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels = np.random.randint(0, 60, (64, 64, 3), np.uint8)
        pixels[16:48, 8 + number : 40 + number] = 220
        Image.fromarray(pixels).save(folder / "images" / f"{number}.png")
        (folder / "labels" / f"{number}.txt").write_text(f"0 {(24 + number) / 64} 0.5 0.5 0.5\n")


def check_ultralytics(device: str) -> list[float]:
    from ultralytics import YOLO, settings
    from ultralytics.data import utils

    settings.update(sync=False)
    utils.check_font = lambda *_: None  # which would download one
    _pictures(data := Path("data").absolute(), 4)
    (data / "set.yaml").write_text(f"path: {data}\ntrain: images\nval: images\nnames: [square]\n")
    place = 0 if device == "cuda" else "cpu"
    (found,) = YOLO("yolo11n.yaml").predict(data / "images" / "0.png", imgsz=64, conf=1e-5, device=place)
    model, quiet = YOLO("yolo11n.yaml"), {"plots": False, "amp": False, "workers": 0, "pretrained": False}
    model.train(data=data / "set.yaml", epochs=2, imgsz=64, batch=4, device=place, exist_ok=True, **quiet)
    losses = model.trainer.label_loss_items(model.trainer.tloss)
    return [len(found.boxes), found.boxes.conf.sum(), *losses.values()]


def check_detector(device: str) -> list[float]:
    """RetinaNet trains with no sampling. Mask R-CNN samples its regions, so of its step only the finiteness counts."""
    from torchvision.models import detection

    image, sizes = torch.rand(3, 96, 96).to(device), {"min_size": 96, "max_size": 96, "weights_backbone": None}
    target = {"boxes": torch.tensor([[8.0, 8, 60, 70]]), "labels": torch.tensor([1]), "masks": torch.ones(1, 96, 96)}
    target = {name: value.to(device) for name, value in target.items()}
    retina = detection.retinanet_resnet50_fpn(num_classes=2, **sizes).to(device)
    few = {"rpn_post_nms_top_n_test": 20, "box_batch_size_per_image": 16, "box_detections_per_img": 5}
    masks = detection.maskrcnn_resnet50_fpn(num_classes=2, **few, **sizes).to(device)
    with torch.no_grad():
        (found,) = masks.eval()([image])
    losses = []
    for model in (retina, masks.train()):
        losses.append(sum(model([image], [target]).values()))
        losses[-1].backward()
        torch.optim.SGD(model.parameters(), 1e-4).step()
    gradient = retina.head.regression_head.bbox_reg.weight.grad.norm()
    return [found["scores"].sum(), found["boxes"].sum(), losses[0].item(), gradient, losses[1].isfinite()]


def check_timm(device: str) -> list[float]:
    import timm.optim

    images, numbers = torch.randn(2, 3, 224, 224).to(device), []
    for name, optimizer in (("efficientnet_b0", "lamb"), ("swin_tiny_patch4_window7_224", "adafactor")):
        model = timm.create_model(name, num_classes=4, drop_path_rate=0).to(device)
        stepper = timm.optim.create_optimizer_v2(model, optimizer, lr=1e-4)
        for _ in range(2):
            stepper.zero_grad()
            (loss := model(images).square().mean()).backward()
            stepper.step()
            numbers.append(loss.item())
    return numbers


def check_diffusers(device: str) -> list[float]:
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "block_out_channels": [32, 64]}
    blocks |= {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"]}
    unet = diffusers.UNet2DConditionModel(sample_size=16, cross_attention_dim=32, **blocks)
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    pipeline = diffusers.StableDiffusionPipeline(diffusers.AutoencoderKL(), unet=unet, scheduler=scheduler, **absent)
    prompts = {name: torch.randn(1, 7, 32).to(device) for name in ("prompt_embeds", "negative_prompt_embeds")}
    options = {"num_inference_steps": 4, "generator": torch.Generator().manual_seed(0), "output_type": "np"}
    (image,) = pipeline.to(device)(**prompts, **options).images
    return [image.mean(), image.std()]


def check_kornia(device: str) -> list[float]:
    import kornia

    image = torch.rand(1, 3, 64, 64).to(device).requires_grad_()
    blurred = kornia.filters.gaussian_blur2d(image, (5, 5), (1.5, 1.5))
    turned = kornia.geometry.rotate(blurred, torch.tensor([20.0], device=device))
    (loss := kornia.losses.ssim_loss(turned, image, 5)).backward()
    edges, lab = kornia.filters.canny(image, hysteresis=False)[0], kornia.color.rgb_to_lab(image)
    return [loss.item(), image.grad.norm(), edges.sum().item(), lab.mean().item()]


def check_monai(device: str) -> list[float]:
    import monai

    model = monai.networks.nets.UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=1).to(device)
    volume, labels = torch.rand(1, 1, 24, 24, 24), torch.randint(2, (1, 1, 24, 24, 24)).to(device)
    volume = monai.data.MetaTensor(volume).to(device)
    (loss := monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)(model(volume), labels)).backward()
    torch.optim.Adam(model.parameters()).step()
    with torch.no_grad():
        whole = monai.inferers.sliding_window_inference(volume, (16, 16, 16), 2, model, mode="gaussian")
    return [loss.item(), whole.abs().mean().item()]


def check_open_clip(device: str) -> list[float]:
    import open_clip

    model, words = open_clip.create_model("ViT-S-32").to(device), open_clip.tokenize(["a dog", "a cat"]).to(device)
    loss = open_clip.ClipLoss()(*model(torch.randn(2, 3, 224, 224).to(device), words))
    loss.backward()
    return [loss.item(), model.logit_scale.grad]
