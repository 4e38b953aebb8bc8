"""Real PyTorch jobs for `record_changes.py`, each of which can run with checkpointing, accumulation or fusing."""

import functools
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
    return Job(model, model.model.layers, language_loss(4000, 128), batch=8, steps=107)


def _double_convolution(channels_in, channels):
    first = nn.Conv2d(channels_in, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels), nn.ReLU(inplace=True)
    second = nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels), nn.ReLU(inplace=True)
    return nn.Sequential(*first, *second)


class Up(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.up = nn.ConvTranspose2d(2 * channels, channels, 2, 2)
        self.convolutions = _double_convolution(2 * channels, channels)

    def forward(self, x, skip):
        x = self.up(x)
        return self.convolutions(torch.cat([x, skip], 1))


class UnrolledUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = _double_convolution(3, 32)
        self.down1, self.down2, self.down3 = (
            nn.Sequential(nn.MaxPool2d(2), _double_convolution(width, 2 * width)) for width in (32, 64, 128)
        )
        self.up1, self.up2, self.up3 = Up(128), Up(64), Up(32)
        self.out = nn.Conv2d(32, 3, 1)

    def forward(self, x):
        x1 = self.first(x)
        x2 = self.down1(x1)
        x3 = self.down2(x2)
        x = self.down3(x3)
        x = self.up1(x, x3)
        x = self.up2(x, x2)
        x = self.up3(x, x1)
        return self.out(x)


def unrolled():
    """A U-Net with no loop in it."""
    model = UnrolledUNet().cuda()
    return Job(model, list(model.children())[:-1], lambda model, batch: model(images(batch, 192)).abs().mean(), 16)


def resnet50():
    import torchvision

    model = torchvision.models.resnet50().cuda()
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    optimizer = functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=1e-4)
    return Job(model, blocks, classifier_loss(224), batch=32, autocast=True, optimizer=optimizer)


def convnext():
    import timm

    model = timm.create_model("convnext_nano").cuda()
    return Job(model, [block for stage in model.stages for block in stage.blocks], classifier_loss(224), batch=32)


def encoder():
    def loss(model, batch):
        return model(torch.randn(batch, 256, 512, device="cuda")).square().mean()

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6).cuda()
    return Job(model, model.layers, loss, batch=32)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=6000, num_layers=4, use_cache=False, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).cuda()
    return Job(model, [*model.encoder.block, *model.decoder.block], language_loss(6000, 192), batch=16)


def qwen():
    """Its tokens are as many as its MLP is wide, so activations have the sizes of weights."""
    from transformers import Qwen2Config, Qwen2ForCausalLM

    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=4096, num_hidden_layers=4, use_cache=False, **shape)).cuda()
    return Job(model, model.model.layers, language_loss(4096, 512), batch=8, autocast=True, clips=True)


def compiled_encoder():
    job = encoder()
    job.compiles = True
    return job


def mobilenet():
    import torchvision

    model = torchvision.models.mobilenet_v2().cuda()
    return Job(model, model.features, classifier_loss(224), batch=16)


def swin():
    import timm

    model = timm.create_model("swin_tiny_patch4_window7_224").cuda()
    return Job(model, [block for stage in model.layers for block in stage.blocks], classifier_loss(224), batch=16)
