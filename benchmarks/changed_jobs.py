"""Real PyTorch jobs for `record_changes.py`, each of which can run with checkpointing, accumulation or fusing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass
class Job:
    model: nn.Module
    layers: Iterable[nn.Module]  # those to checkpoint
    loss: Callable  # from the model and a batch size
    batch: int
    autocast: bool = False
    clips: bool = False
    compiles: bool = False
    trains: bool = True
    optimizer: Callable = torch.optim.AdamW
    steps: int = 3


def images(batch, side):
    return torch.randn(batch, 3, side, side, device="cuda")


def language_loss(words, length):
    def loss(model, batch):
        tokens = torch.randint(words, (batch, length), device="cuda")
        return model(input_ids=tokens, labels=tokens).loss

    return loss


def classifier_loss(side):
    def loss(model, batch):
        return functional.cross_entropy(model(images(batch, side)), torch.randint(1000, (batch,), device="cuda"))

    return loss


class Convolutions(nn.Module):
    def __init__(self, channels_in, channels):
        super().__init__()
        self.first, self.first_norm = nn.Conv2d(channels_in, channels, 3, padding=1), nn.GroupNorm(8, channels)
        self.second, self.second_norm = nn.Conv2d(channels, channels, 3, padding=1), nn.GroupNorm(8, channels)

    def forward(self, x):
        x = functional.silu(self.first_norm(self.first(x)))
        return functional.silu(self.second_norm(self.second(x)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(Convolutions(a, b) for a, b in [(3, 32), (32, 64), (64, 128), (128, 256)])
        self.middle = Convolutions(256, 256)
        self.up = nn.ModuleList(Convolutions(a, b) for a, b in [(512, 128), (256, 64), (128, 32), (64, 32)])
        self.out = nn.Conv2d(32, 3, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            x = block(x)
            skips.append(x)
            x = functional.max_pool2d(x, 2)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.out(x)


def unet():
    def loss(model, batch):
        noisy = images(batch, 192)
        return functional.mse_loss(model(noisy), noisy)

    model = UNet().cuda()
    return Job(model, [*model.down, model.middle, *model.up], loss, batch=16)


def _llama(layers=6, width=768, words=8000):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_attention_heads": width // 64}
    return LlamaForCausalLM(LlamaConfig(vocab_size=words, num_hidden_layers=layers, use_cache=False, **shape))


def lora():
    import peft

    base = _llama().cuda()
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    return Job(model, base.model.layers, language_loss(8000, 512), batch=8)


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


def compiled():
    def loss(model, batch):
        return model(torch.randn(batch, 256, 512, device="cuda")).square().mean()

    model = nn.Sequential(*(Mlp(512) for _ in range(6))).cuda()
    return Job(model, list(model), loss, batch=64, compiles=True)


def inference():
    return Job(_llama().cuda().eval(), [], language_loss(8000, 512), batch=16, trains=False, steps=6)


def bert():
    from transformers import BertConfig, BertForMaskedLM

    model = BertForMaskedLM(BertConfig(num_hidden_layers=6, vocab_size=9000)).cuda()
    return Job(model, model.bert.encoder.layer, language_loss(9000, 256), batch=32, autocast=True, clips=True)


def vit():
    import timm

    model = timm.create_model("vit_small_patch16_224").cuda()
    return Job(model, model.blocks, classifier_loss(224), batch=48, autocast=True)


def llama():
    """Large for its batch, so that the optimizer matters."""
    model = _llama(layers=4, width=1536, words=16000).cuda()
    return Job(model, model.model.layers, language_loss(16000, 128), batch=4, clips=True)


def long():
    """Its history has about 300,000 entries, for `page.py`."""
    model = _llama(layers=8, width=256, words=4000).cuda()
    return Job(model, model.model.layers, language_loss(4000, 128), batch=8, steps=75)
