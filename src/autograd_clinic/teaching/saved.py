"""How much memory a graph's saved tensors take."""

from torch import Tensor

from autograd_diagnosis.graph.internals import saved_tensors
from autograd_diagnosis.graph.snapshot import walk


def saved_megabytes(tensor: Tensor) -> float:
    """What the nodes behind a tensor still hold. Memory that several of them save counts once."""
    nodes = walk(filter(None, [tensor.grad_fn]))
    storages = [saved.untyped_storage() for node in nodes for _, saved in saved_tensors(node)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 1e6
