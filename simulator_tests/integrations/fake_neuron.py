"""Tensors that claim to be on a Neuron device. They prove our plumbing, and nothing more.

Like the real ones they have no NumPy view and do not mix with CPU tensors. Unlike them they refuse
to show a value at all, because doing so cuts a traced graph.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("xla:0")
_HOST_READS = {"numpy", "__array__", "item", "tolist", "__bool__", "__int__", "__index__", "cpu"}


class NeuronTensor(torch.Tensor):
    device = DEVICE

    def detach(self):  # inside a custom operator, __torch_function__ is switched off
        return to_device(super().detach())

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = function.__name__
        assert name not in _HOST_READS, f"{name} reads a Neuron tensor on the host"
        for leaf in tree_leaves((args, kwargs)):
            assert type(leaf) is not torch.Tensor or not leaf.ndim, f"{name} mixes in a CPU tensor"
        return super().__torch_function__(function, types, args, kwargs)


def to_device(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.as_subclass(NeuronTensor), tree)


def to_host(tree):
    """CPU tensors over the same memory."""
    with torch._C.DisableTorchFunctionSubclass():
        return tree_map_only(NeuronTensor, lambda tensor: tensor.as_subclass(torch.Tensor), tree)


class NeuronRuntime(TorchFunctionMode):
    """Inside it, `device=DEVICE` and `.to(DEVICE)` give such tensors."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.to and args[1:] == (DEVICE,):
            return to_device(args[0].clone())
        if str(kwargs.get("device")).startswith(DEVICE.type):
            return to_device(function(*args, **kwargs | {"device": "cpu"}))
        return function(*args, **kwargs)


def as_graph_operation(run, arguments):
    """Run a kernel as torch-xla does: it leaves its inputs alone, and returns new tensors."""
    tensors = {name: value for name, value in arguments.items() if hasattr(value, "shape")}
    assert {type(tensor) for tensor in tensors.values()} == {NeuronTensor}
    assert not any(tensor.requires_grad for tensor in tensors.values())
    copies = {name: tensor.clone() for name, tensor in to_host(tensors).items()}
    return to_device(run(**arguments | copies))
