import re

import pytest
import torch
from torch import nn

from autograd_clinic.teaching.search import crop, make_marked_dot, shared_nodes


def two_steps(keeps_features):
    torch.manual_seed(0)
    body = nn.Linear(2, 2)
    head = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20)))
    kept = body(torch.ones(1, 2)).tanh()
    first, second = (
        head(kept if keeps_features else body(torch.ones(1, 2)).tanh()).sum() for _ in range(2)
    )
    return first, second, dict(nn.ModuleDict({"body": body, "head": head}).named_parameters())


def test_only_an_old_graph_is_shared():
    assert not shared_nodes(*two_steps(False)[:2])
    assert "TanhBackward0" in {node.name() for node in shared_nodes(*two_steps(True)[:2])}


def test_the_crop_keeps_the_join_its_weight_and_both_losses():
    first, second, params = two_steps(True)
    whole = make_marked_dot(first, second, params)
    source = crop(whole, shared_nodes(first, second)).source
    for text in ("body.bias", "TanhBackward0", "plum", "loss 1", "loss 2", "more nodes"):
        assert text in source
    assert "head.19" in whole.source and "head.19" not in source
    assert set(re.findall(r"(\d+) ->", source)) <= set(re.findall(r"^\t(\d+) \[", source, re.M))


def test_a_crop_around_nothing_says_so():
    first, second, params = two_steps(False)
    with pytest.raises(ValueError, match="Nothing in `near`"):
        crop(make_marked_dot(first, second, params), set())
