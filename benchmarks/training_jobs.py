"""Real training jobs, built from configs with random weights. Each is a function that runs one step at batch n."""

import timm
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

DEVICE = "cuda"
TOKENS = 512


def language_model(kind, config):
    with torch.device(DEVICE):
        model = kind.from_config(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(n):
        tokens = torch.randint(config.vocab_size, (n, TOKENS), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def image_model(name):
    with torch.device(DEVICE):
        model = timm.create_model(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(n):
        optimizer.zero_grad()  # the other common order: the gradients live on between steps
        images = torch.randn(n, 3, 224, 224, device=DEVICE)
        labels = torch.randint(1000, (n,), device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16}
JOBS = {
    "GPT-2": lambda: language_model(AutoModelForCausalLM, transformers.GPT2Config()),
    "ViT-B/16": lambda: image_model("vit_base_patch16_224"),
    "BERT": lambda: language_model(AutoModelForMaskedLM, transformers.BertConfig()),
    "ResNet-50": lambda: image_model("resnet50"),
    "Llama": lambda: language_model(AutoModelForCausalLM, transformers.LlamaConfig(**LLAMA)),
    "Swin-T": lambda: image_model("swin_tiny_patch4_window7_224"),
    "ConvNeXt-B": lambda: image_model("convnext_base"),
}
