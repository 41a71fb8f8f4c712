"""`pytorch.convert`, and cutting a net before its head."""

import numpy as np
import pytest
import torch
from torch import nn as tnn

import sparknorm
from sparknorm import nn
from sparknorm.errors import ConfigError, FormatError
from sparknorm.foreign import OnnxModel
from sparknorm.formats import pytorch
from sparknorm.formats.onnx.wrapping import unwrapped
from tests.formats.onnx.models import assert_same
from tests.formats.onnx.test_pytorch import Function, resnet


def expected(module, *inputs):
    with torch.no_grad():
        return module.eval()(*inputs).numpy()


def test_known_layers_stay_trainable_and_the_module_is_left_alone():
    module, row = resnet()
    module(x := torch.randn(5, *row))
    net = pytorch.convert(module, torch.zeros(1, *row))
    assert all(member.training for member in module.modules())
    assert sum(isinstance(layer, nn.BatchNorm) for layer in net) == 6
    assert_same(net.predict(x.numpy()), expected(module, x))


@pytest.mark.slow
def test_the_rest_is_wrapped_up_to_the_last_layers_that_can_train():
    module = tnn.Sequential(
        tnn.Linear(4, 8),
        tnn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        Function(lambda x: x.cos().mean(1)),
        tnn.BatchNorm1d(8),
        tnn.Linear(8, 3),
    )
    net = pytorch.convert(module, np.ones((2, 5, 4), "f4"))
    assert isinstance(net[0], OnnxModel)
    assert [type(layer) for layer in net[1]][-2:] == [nn.BatchNorm, nn.Linear]
    x = torch.randn(7, 5, 4)
    assert_same(net.predict(x.numpy()), expected(module, x))
    assert_same(sparknorm.without_head(net).predict(x.numpy()), expected(module[:-1], x))


def test_a_transformers_last_block_works_only_on_the_token_that_is_read():
    block = tnn.Sequential(tnn.LayerNorm(4), tnn.Linear(4, 8), tnn.GELU(), tnn.Linear(8, 4))
    attend = Function(lambda x: (x @ x.transpose(1, 2)).softmax(-1) @ x)
    module = tnn.Sequential(attend, Function(lambda x, f: (x + f(x))[:, 0], block))
    net = pytorch.converted(module, torch.randn(2, 5, 4), free_axes=[1], splits=False)
    nodes = [node.op_type for node in unwrapped(net)[0].graph.node]
    assert nodes.index("Softmax") < nodes.index("Gather") < nodes.index("LayerNormalization")
    x = torch.randn(3, 7, 4)
    assert_same(net.predict(x.numpy()), expected(module, x))


class Named(tnn.Module):
    def __init__(self):
        super().__init__()
        self.words = tnn.Embedding(9, 3)

    def forward(self, x, ids):
        return {"sum": self.words(ids).cumsum(1)[:, -1] + x, "best": x.argmax(1)}


def test_named_inputs_and_outputs_with_a_free_length():
    module = Named()
    example = {"ids": torch.tensor([[1, 2, 3]]), "x": torch.zeros(1, 3)}
    net = pytorch.convert(module, example)
    x = {"x": torch.randn(4, 3), "ids": torch.randint(9, (4, 3))}
    y = net.predict({name: part.numpy() for name, part in x.items()})
    assert list(y) == ["sum", "best"]
    assert_same(y, [part.detach().numpy() for part in module(**x).values()])
    net = pytorch.convert(
        tnn.Sequential(module.words, tnn.Softplus()), example["ids"], free_axes=[1]
    )
    assert [row.shape for row in net.predict([[1], [2, 3, 4, 5]])] == [(1, 3), (4, 3)]


@pytest.mark.slow
def test_an_export_that_computes_something_else_is_refused():
    through_numpy = Function(lambda x: x + torch.from_numpy(np.sort(x.numpy(), axis=1))[:1])
    with pytest.raises(FormatError, match="cannot be converted"):
        pytorch.convert(through_numpy, torch.randn(2, 4))


def test_a_net_is_cut_before_its_last_linear_layer():
    body = nn.Linear(4, 3), nn.ReLU()
    net = nn.Sequential(body[0], nn.Sequential(body[1], nn.Linear(3, 2)), nn.Softmax())
    net.class_names = ("no", "yes")
    assert sparknorm.without_head(net) == nn.Sequential(body[0], nn.Sequential(body[1]))
    with pytest.raises(ConfigError, match="has no head"):
        sparknorm.without_head(nn.Sequential(*body))


def test_a_branch_that_only_long_rows_take_is_exported_too():
    def within_a_window(x):
        return x[:, -40:].sum(1) if x.shape[1] > 40 else x.sum(1)

    module, x = Function(within_a_window), torch.randn(3, 90, 4)
    net = pytorch.convert(module, x[:, :5], free_axes=[1])
    for rows in (x, x[:, :7]):
        assert_same(net.predict(rows.numpy()), expected(module, rows))
