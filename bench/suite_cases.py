"""The suite's whole models, with random weights."""

import fnmatch
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from common import HERE, kernelbench_paths
from fusewright.core import task_files

F32, BF16 = torch.float32, torch.bfloat16
SMALL_GPT = {"vocabulary": 65, "context": 256, "width": 384, "heads": 6, "depth": 6}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


class Case(NamedTuple):
    # Takes a batch size, and gives a float32 model and its inputs.
    build: Callable
    batch: int
    dtype: torch.dtype
    # The speed-up wanted over the peer.
    target: float
    channels_last: bool = False
    # Under autocast to `dtype`, if that is not float32.
    trains: bool = False

    def load(self, device):
        torch.manual_seed(0)
        with device:
            model, inputs = self.build(self.batch)
        dtype = F32 if self.trains else self.dtype
        layout = {"memory_format": torch.channels_last} if self.channels_last else {}
        inputs = [x.to(dtype, **layout) if x.is_floating_point() else x for x in inputs]
        return model.to(dtype, **layout).train(self.trains), inputs


class Problem(NamedTuple):
    """One of KernelBench's, which are timed in training mode without gradients."""

    path: Path
    target: float = 0.95
    trains: bool = False

    def load(self, device):
        task = task_files.load(self.path, device, {})
        # A first call may set up state, such as by moving it to the device.
        task.model(*task.inputs)
        return task.model, task.inputs


class HiddenStates(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, ids, mask):
        return self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state


class ClassifierLoss(nn.Module):
    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.classifier(images), labels)


class SequenceLoss(ClassifierLoss):
    def forward(self, ids, mask, labels):
        return self.classifier(input_ids=ids, attention_mask=mask, labels=labels).loss


def bert_loss():
    from transformers import BertConfig, BertForSequenceClassification

    return SequenceLoss(BertForSequenceClassification(BertConfig()))


def bert(tokens, **sizes):
    def build(batch):
        from transformers import BertConfig, BertModel

        config = BertConfig(**sizes)
        lengths = torch.randint(tokens // 2, tokens, (batch, 1))
        mask = (torch.arange(tokens) < lengths).long()
        ids = torch.randint(config.vocab_size, (batch, tokens)) * mask
        return HiddenStates(BertModel(config)), [ids, mask]

    return build


def from_timm(name):
    def build(batch):
        import timm

        model = timm.create_model(name)
        return model, [torch.randn(batch, *model.default_cfg["input_size"])]

    return build


def encoder(batch):
    layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 12), [torch.randn(batch, 128, 768)]


def vision(name):
    def build(batch):
        from torchvision.models import get_model

        return get_model(name), [torch.randn(batch, 3, 224, 224)]

    return build


def resnet50_loss(batch):
    model, inputs = vision("resnet50")(batch)
    return ClassifierLoss(model), [*inputs, torch.randint(1000, (batch,))]


def plain(name, **sizes):
    def build(batch):
        path = HERE / "models" / f"{name}.py"
        task = task_files.load(path, torch.get_default_device(), sizes | {"batch_size": batch})
        return task.model, task.inputs

    return build


VIT = from_timm("vit_base_patch16_224")
CASES = {
    "minilm-f32-b1": Case(bert(32, **MINILM), 1, F32, 2.2),
    "bert-bf16-b1": Case(bert(128), 1, BF16, 1.6),
    "bert-bf16-b64": Case(bert(128), 64, BF16, 1.25),
    "bert-f32-b64": Case(bert(128), 64, F32, 2.8),
    "vit-bf16-b1": Case(VIT, 1, BF16, 1.6),
    "vit-bf16-b64": Case(VIT, 64, BF16, 1.35),
    "vit-f32-b64": Case(VIT, 64, F32, 2.8),
    "encoder-bf16-b64": Case(encoder, 64, BF16, 1.25),
    "gpt-bf16-b8": Case(plain("gpt"), 8, BF16, 1.25),
    "decoder-bf16-b1": Case(plain("decoder"), 1, BF16, 1.35),
    "resnet50-bf16-b1": Case(vision("resnet50"), 1, BF16, 1.4, channels_last=True),
    "resnet50-bf16-b64": Case(vision("resnet50"), 64, BF16, 1.6, channels_last=True),
    "resnet50-f32-b1": Case(vision("resnet50"), 1, F32, 1.3),
    "resnet50-f32-b64": Case(vision("resnet50"), 64, F32, 1.4),
    "efficientnet-bf16-b64": Case(vision("efficientnet_b0"), 64, BF16, 1.8, channels_last=True),
    "convnext-bf16-b64": Case(vision("convnext_tiny"), 64, BF16, 1.6, channels_last=True),
    "train-gpt-amp": Case(plain("gpt"), 8, BF16, 1.25, trains=True),
    "train-smallgpt-amp": Case(plain("gpt", **SMALL_GPT), 64, BF16, 1.4, trains=True),
    "train-gpt-f32": Case(plain("gpt"), 4, F32, 2.3, trains=True),
    "train-resnet50-amp": Case(resnet50_loss, 64, BF16, 1.3, channels_last=True, trains=True),
}

# The first of under 45 M parameters in timm 1.0.32's list, shuffled with the seed 2027.
DRAWN = [
    "hrnet_w30",
    "caformer_s36",
    "crossvit_18_240",
    "efficientnet_b3_pruned",
    "skresnet50",
    "mixnet_s",
    "repvit_m1_0",
    "efficientvit_m2",
    "focalnet_tiny_lrf",
    "hgnetv2_b4",
    "emo2_20m",
    "shvit_s3",
    "coatnet_nano_cc_224",
    "tf_efficientnet_lite3",
    "lcnetv2_base",
    "vit_small_patch16_rope_224",
    "lowformer_e1",
    "ecaresnet26t",
    "sedarknet21",
    "resnet34",
]


def case_named(name):
    """One of the suite, the U-Net, cell/KIND, timm/MODEL/BATCH or levelL/NUMBER."""
    if name.startswith("level"):
        level, number = name.removeprefix("level").split("/")
        return Problem(kernelbench_paths(level)[int(number)])
    if name.startswith("cell/"):
        return Case(plain("cells", kind=name.removeprefix("cell/")), 16, F32, 1)
    if name.startswith("timm/"):
        _, model, batch = name.split("/")
        return Case(from_timm(model), int(batch), BF16, 0.95, channels_last=True)
    return Case(plain("unet"), 16, torch.float16, 1.4) if name == "unet" else CASES[name]


def matching(patterns):
    own = [name for name in CASES if any(fnmatch.fnmatch(name, each) for each in patterns)]
    return own + [name for name in patterns if name.startswith(("cell/", "timm/", "level"))]
