"""Small, real PyTorch jobs for `record_jobs.py`. Each takes a batch size and does the same thing every time."""

import random

import torch
from torch import nn
from torch.nn import functional


def train(model, loss_of_step, steps):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of_step(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


class Mixer(nn.Module):
    def __init__(self, width=768, words=8000):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(4)
        )
        self.head = nn.Linear(width, words)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten())


def compiled(batch):
    """A language model under torch.compile."""
    model = Mixer().cuda()
    forward = torch.compile(model, dynamic=False)
    train(model, lambda step: forward(torch.randint(8000, (batch, 384), device="cuda")), steps=3)


def checkpointed(batch):
    """Llama with gradient checkpointing."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=4000, use_cache=False, **shape))
    model.gradient_checkpointing_enable()
    model.train()

    def loss_of_step(step):
        tokens = torch.randint(4000, (batch, 512), device="cuda")
        return model(tokens, labels=tokens).loss

    train(model, loss_of_step, steps=3)


def hoarder(batch):
    """A classifier with a planted leak: it keeps each step's scores, 64 KiB for each item of the batch."""
    with torch.device("cuda"):
        model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024))
    kept = []

    def loss_of_step(step):
        scores = model(torch.randn(batch * 16, 1024, device="cuda"))
        kept.append(scores.detach().float())
        return scores.square().mean()

    train(model, loss_of_step, steps=12)


def vit(batch):
    """A vision transformer that trains, empties the cache, evaluates at twice the batch and trains again."""
    import timm

    with torch.device("cuda"):
        model = timm.create_model("vit_small_patch16_224", depth=6)
    for _ in range(2):
        train(model, lambda step: model(torch.randn(batch, 3, 224, 224, device="cuda")).square().mean(), steps=2)
        torch.cuda.empty_cache()
        with torch.no_grad():
            model(torch.randn(2 * batch, 3, 224, 224, device="cuda"))


def varied(batch):
    """An encoder whose sequences have another length at every step."""
    with torch.device("cuda"):
        layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
        model = nn.Sequential(nn.TransformerEncoder(layer, 3), nn.Linear(512, 6000))
    lengths = random.Random(0).sample(range(100, 400), 8)
    train(model, lambda step: model(torch.randn(batch, lengths[step], 512, device="cuda")).logsumexp(-1).mean(), 8)


def overlapped(batch):
    """Inputs are made on a second stream, and the CPU runs ahead of the GPU, so their frees complete late."""
    loader = torch.cuda.Stream()
    weights = torch.randn(4096, 4096, device="cuda")
    for _ in range(24):
        with torch.cuda.stream(loader):
            inputs = torch.randn(batch * 64, 4096, device="cuda")
        torch.cuda.current_stream().wait_stream(loader)
        inputs.record_stream(torch.cuda.current_stream())
        (inputs @ weights).relu() @ weights


def autoencoder(batch):
    """Convolutions, whose workspaces cuDNN chooses."""
    layers = []
    with torch.device("cuda"):
        for wide, wider in (3, 48), (48, 96), (96, 192):
            layers += [nn.Conv2d(wide, wider, 3, 2, 1), nn.GroupNorm(8, wider), nn.SiLU()]
        for wide, narrower in (192, 96), (96, 48), (48, 3):
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(wide, narrower, 3, padding=1), nn.SiLU()]
    model = nn.Sequential(*layers)

    def loss_of_step(step):
        images = torch.randn(batch, 3, 160, 160, device="cuda")
        return functional.mse_loss(model(images), images)

    train(model, loss_of_step, steps=3)


def bert(batch):
    """Masked language modelling."""
    from transformers import BertConfig, BertForMaskedLM

    with torch.device("cuda"):
        model = BertForMaskedLM(BertConfig(num_hidden_layers=4, vocab_size=9000))

    def loss_of_step(step):
        tokens = torch.randint(9000, (batch, 200), device="cuda")
        return model(tokens, labels=tokens).loss

    train(model, loss_of_step, steps=3)


def convnext(batch):
    import timm

    with torch.device("cuda"):
        model = timm.create_model("convnext_nano")
    train(model, lambda step: model(torch.randn(batch, 3, 224, 224, device="cuda")).square().mean(), steps=3)


def recurrent(batch):
    with torch.device("cuda"):
        model = nn.ModuleList([nn.LSTM(512, 1024, 2, batch_first=True), nn.Linear(1024, 10_000)])

    def loss_of_step(step):
        hidden, _ = model[0](torch.randn(batch, 100, 512, device="cuda"))
        return model[1](hidden).logsumexp(-1).mean()

    train(model, loss_of_step, steps=3)
