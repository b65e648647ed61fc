"""Lesson 5's crop of a torchviz picture keeps a view's base, and what one node saved."""

import torch
from torch import nn
from torchviz import make_dot

from autograd_clinic.teaching.search import crop_to


def test_only_the_chosen_node_keeps_its_saved_tensor():
    layers = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
    base = layers(torch.randn(3, 2, 5))
    view = base.permute(0, 2, 1)
    names = {"view": view, "base": base, **dict(layers.named_parameters())}
    source = crop_to(make_dot(view, params=names, show_saved=True), base.grad_fn).source
    assert all(f'label="{name}' in source for name in ("view", "base", "result", "1.weight"))
    assert source.count("dir=none") == 1
    assert "Convolution" not in source
