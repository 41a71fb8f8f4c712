"""The check of the public API notices each kind of break, and lets additions pass."""

import inspect
from types import SimpleNamespace
from typing import Annotated

import pytest
import typer

from sparknorm.core import checks
from sparknorm.ml.params import KeywordParams, param
from tools import check_api, describe_api


def api(**members):
    return describe_api.of_package(SimpleNamespace(__name__="p", __all__=[*members], **members))


def generated(like):
    """A class whose constructor, like a layer's, is written nowhere in the source."""
    return type("Layer", (), {"__signature__": inspect.signature(like)})


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (lambda size, eps=1e-5, more=0, *, name=None, other=1: None, []),
        (lambda size, epsilon=1e-5, *, name=None: None, ["parameter was removed: eps"]),
        (
            lambda size, eps=1e-3, *, name=None: None,
            ["parameter default was changed: eps, from 1e-05 to 0.001"],
        ),
        (lambda size, more=0, eps=1e-5, name=None: None, ["positional parameter was moved: eps"]),
        (lambda size, eps=1e-5, *, name: None, ["parameter is now required: name"]),
    ],
    ids=["added", "renamed", "default", "moved", "required"],
)
def test_a_generated_constructor(now, expected):
    old = api(Layer=generated(lambda size, eps=1e-5, *, name=None: None))
    found = check_api.breakages(old, api(Layer=generated(now), more=len))
    assert found == [f"p.Layer: {line}" for line in expected]


def test_a_removed_name():
    assert check_api.breakages(api(load=len, save=len), api(load=len)) == [
        "p.save: public object was removed"
    ]


def test_a_stages_params():
    def stage(**defaults):
        declared = {
            name: param(name, checks.integer(), "", value) for name, value in defaults.items()
        }
        return api(Stage=type("Stage", (KeywordParams,), declared))

    assert set(check_api.breakages(stage(seed=0, patience=5), stage(seed=1))) >= {
        "p.Stage: parameter was removed: patience",
        "p.Stage: parameter default was changed: seed, from 0 to 1",
        "p.Stage.setPatience: public object was removed",
    }


def test_a_removed_flag():
    def commands(flag):
        def fit(epochs: Annotated[int, typer.Option(flag)] = 1): ...

        app = typer.Typer()
        app.command("fit")(fit)
        app.command("other")(lambda: None)
        return describe_api.of_commands(app)

    assert check_api.breakages(commands("--epochs"), commands("--passes")) == [
        "sparknorm fit: parameter was removed: --epochs VALUE"
    ]


def test_only_names_that_the_docs_show_are_promised():
    class Net:
        def predict(self): ...
        def helper(self): ...
        def __len__(self): ...

    docs = "A helper can save a `Net`:\n```python\nload(path).predict()\n```"
    promised = check_api.documented(api(Net=Net, load=len, save=len), docs)
    assert set(promised) == {"p.Net", "p.Net.predict", "p.Net.__len__", "p.load"}
    assert check_api.breakages(promised, api(load=len)) == ["p.Net: public object was removed"]


def test_a_missing_commit_is_explained(tmp_path):
    with pytest.raises(SystemExit, match=r"released commit 1234567 .*git fetch --unshallow"):
        check_api.export("1234567" + "0" * 33, tmp_path)
