import torch

from autograd_clinic.teaching.saved import saved_megabytes


def test_memory_that_is_saved_twice_or_through_a_view_counts_once():
    y = torch.ones(250_000, requires_grad=True).exp()
    assert saved_megabytes((y * y).sum() + y[:10].sin().sum()) == 1


def test_backward_frees_it_unless_the_graph_is_retained():
    loss = torch.ones(250_000, requires_grad=True).exp().sum()
    loss.backward(retain_graph=True)
    assert saved_megabytes(loss) == 1
    loss.backward()
    assert saved_megabytes(loss) == 0


def test_a_tensor_without_a_graph_holds_nothing():
    assert saved_megabytes(torch.ones(3, requires_grad=True)) == 0
