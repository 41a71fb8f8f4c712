import pytest

from sparknorm import nn
from sparknorm.testing import check_module
from tests.nn.layer_table import TABLE


@pytest.mark.parametrize("row", TABLE)
def test_module_keeps_the_contract(row, engine):
    check_module(
        *TABLE[row].sample(), differentiable=TABLE[row].differentiable, same_bits=engine == "numba"
    )


def test_every_module_class_has_a_row():
    """A TableEncoder takes no arrays. Its tests are in tests/tables."""
    exported = {getattr(nn, name) for name in nn.__all__}
    classes = {c for c in exported if isinstance(c, type) and issubclass(c, nn.Module)}
    assert classes - {type(row.build()) for row in TABLE.values()} == {nn.Module, nn.TableEncoder}


class WrongGradient(nn.Module):
    def apply(self, x, ctx):
        return x * x, lambda g: g * x


class MixesRows(nn.Module):
    def apply(self, x, ctx):
        return x[::-1], lambda g: g[::-1]


@pytest.mark.parametrize(("layer", "check"), [(WrongGradient, "gradients"), (MixesRows, "shards")])
def test_the_checks_catch_a_faulty_layer(layer, check, rng):
    with pytest.raises(AssertionError, match=f"{layer.__name__} fails the check '{check}'"):
        check_module(layer(), rng.normal(size=(4, 3)))
