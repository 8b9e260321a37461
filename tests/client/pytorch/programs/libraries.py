"""Programs written for "cuda" with well-known libraries. Each prints its results as JSON, with its calls to a lender.

They share a process, since importing the libraries takes longer than running them.
"""

import json
import runpy
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parents[4]
EXAMPLES = ROOT / "examples"
drawing_as_the_host = runpy.run_path(str(ROOT / "testbed" / "seeds.py"))["drawing_as_the_host"]


def example(name):
    with redirect_stdout(StringIO()) as output:
        sys.argv[1:] = []
        names = runpy.run_path(str(EXAMPLES / name))
    assert names["model"].device.type == DEVICE
    return output.getvalue()


def generation():
    generate = transformers.pipeline("text-generation", "distilbert/distilgpt2", device=DEVICE)
    greedy = generate("The GPU in the next room", max_new_tokens=20, do_sample=False)
    static = generate("The GPU in the next room", max_new_tokens=4, do_sample=False, cache_implementation="static")
    torch.manual_seed(0)
    return [greedy, static, generate("Once upon a time", max_new_tokens=10, do_sample=True, top_p=0.9)]


def chat():
    return example("chat.py")


def embeddings():
    return example("search.py")


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(DEVICE)
    images = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model(images.to(DEVICE)).logits[:, :50].flatten().tolist()


def fine_tuning():
    """In bfloat16. Natively that is the CPU's autocast, whose policy differs a little from CUDA's."""
    name, folder = "sentence-transformers/all-MiniLM-L6-v2", tempfile.TemporaryDirectory()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [f"This {thing} is {word}." for thing in ("film", "book", "song", "meal") for word in ("awful", "great")]
    data = [tokenizer(text) | {"label": number % 2} for number, text in enumerate(texts)]

    def train(resume):
        transformers.set_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_hidden_layers=2)
        options = {"per_device_train_batch_size": 4, "max_steps": 4, "save_steps": 2, "logging_steps": 1}
        arguments = transformers.TrainingArguments(
            folder.name, bf16=True, use_cpu=DEVICE == "cpu", learning_rate=5e-4, disable_tqdm=True, **options
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        with redirect_stdout(StringIO()):
            trainer.train(resume)
        assert model.device.type == DEVICE
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], model.classifier.weight

    with folder:
        (losses, weights), (resumed_losses, resumed_weights) = train(None), train(f"{folder.name}/checkpoint-2")
    torch.testing.assert_close([resumed_losses, resumed_weights], [losses, weights])
    return losses


def diffusion():
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "block_out_channels": (8, 16)}
    blocks |= {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"], "layers_per_block": 1, "norm_num_groups": 4}
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        unet=diffusers.UNet2DConditionModel(sample_size=8, cross_attention_dim=8, attention_head_dim=2, **blocks),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        **dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor")),
        requires_safety_checker=False,
    )
    prompts = {name: torch.randn(1, 4, 8).to(DEVICE) for name in ("prompt_embeds", "negative_prompt_embeds")}

    def draw():
        generator = torch.Generator(DEVICE).manual_seed(1)
        return pipeline(**prompts, num_inference_steps=3, generator=generator, output_type="np").images.ravel().tolist()

    pipeline.to(DEVICE)
    image = draw()
    if DEVICE == "cuda":
        pipeline.enable_model_cpu_offload()
        assert draw() == image
    return image


def lightning_fit():
    import lightning

    class Fit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, number):
            assert batch.device.type == DEVICE
            loss = (self.layer(batch) - batch[:, :1]).square().mean()
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    lightning.seed_everything(0, verbose=False)
    model, loader = Fit(), torch.utils.data.DataLoader(torch.randn(32, 4), 8)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        lightning.Trainer(max_epochs=3, default_root_dir=folder, enable_progress_bar=False).fit(model, loader)
    return model.layer.weight.flatten().tolist()


def calls():
    return sys.modules["neargpu"].report().ops if "neargpu" in sys.modules else 0


if __name__ == "__main__":
    outcomes, left_out = {}, sys.argv[1:]
    for program in (generation, chat, embeddings, resnet, fine_tuning, diffusion, lightning_fit):
        if program.__name__ in left_out:
            continue
        before = calls()
        with drawing_as_the_host():
            outcomes[program.__name__] = {"result": program(), "calls": calls() - before}
    print(json.dumps(outcomes))
