"""Libraries for text and speech. The models are those of `python -m testbed.models`."""

import torch

_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _small(kind: str, **more: int) -> tuple[torch.nn.Module, object]:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    words = AutoTokenizer.from_pretrained(_CHAT)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=len(words), num_key_value_heads=2, **sizes, **more)
    return AutoModelForCausalLM.from_config(config), words


def check_qlora(device: str) -> list[float]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer

    model, words = _small("llama")
    model.save_pretrained("model")
    packed = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained("model", quantization_config=packed, device_map=device)
    texts = Dataset.from_dict({"text": [f"The GPU next door is number {number}." for number in range(8)]})
    steps = {"max_steps": 3, "logging_steps": 1, "learning_rate": 0.02, "optim": "adamw_8bit", "bf16": False}
    settings = SFTConfig("out", use_cpu=device == "cpu", report_to="none", save_strategy="no", **steps)
    adapters = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(model, settings, train_dataset=texts, processing_class=words, peft_config=adapters)
    trainer.train()
    weight = model.model.layers[0].mlp.up_proj.base_layer.weight
    assert (weight.dtype, weight.device.type) == (torch.uint8, device)
    return [line[key] for line in trainer.state.log_history for key in ("loss", "train_loss") if key in line]


def check_experts(device: str) -> list[float]:
    model, words = _small("mixtral", num_local_experts=4)
    tokens = words("A borrowed GPU", return_tensors="pt").input_ids.to(device)
    (loss := model.to(device)(tokens, labels=tokens).loss).backward()
    torch.optim.AdamW(model.parameters()).step()
    with torch.no_grad():
        return [loss.item(), *model.eval()(tokens).logits[0].logsumexp(-1)]


def check_sentences(device: str) -> list[float]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
    vectors = model.encode(["Lend me a GPU.", "May I borrow a graphics card?", "Soup."], convert_to_tensor=True)
    return model.similarity(vectors, vectors)[0].tolist()


def check_whisper(device: str) -> list[float]:
    import whisper

    model = whisper.Whisper(whisper.ModelDimensions(80, 1500, 32, 2, 2, 51865, 24, 32, 2, 2))
    torch.nn.init.normal_(model.decoder.positional_embedding)
    options = {"fp16": False, "temperature": 0, "language": "en", "word_timestamps": True, "sample_len": 6}
    segments = model.to(device).transcribe(torch.randn(16000) / 10, **options)["segments"]
    return [number for each in segments for number in (each["avg_logprob"], each["end"], *each["tokens"])]
