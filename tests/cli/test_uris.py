"""The commands read and write at any URI that the session reaches."""

import json

import pytest

from sparknorm import nn

pytestmark = pytest.mark.usefixtures("spark")


@pytest.mark.slow
def test_train_and_predict_with_everything_at_a_uri(run, store, tmp_path):
    rows = "".join(f"{i},{i % 3},{i % 2}\n" for i in range(20))
    (tmp_path / "rows.csv").write_text(f"a,b,label\n{rows}")
    nn.Linear(2, 2).save(tmp_path / "start.safetensors")
    train = f"""train --input {store}/rows.csv --columns a,b --model {store}/start.safetensors
        --save {store}/out/net.safetensors --checkpoint {store}/run --epochs 2""".split()
    assert f"History: {store}/out/net.history.json" in run(*train)
    assert len(json.loads((tmp_path / "out/net.history.json").read_text())) == 2
    assert (tmp_path / "run/checkpoint.safetensors").exists()
    assert "exists; give --overwrite" in run(*train, code=1)
    run("convert", f"{store}/out/net.safetensors", f"{store}/out/net.prototxt")
    assert "Linear" in run("inspect", f"{store}/out/net.caffemodel")
    predict = f"predict --input {store}/rows.csv --model {store}/out/net.safetensors".split()
    run(*predict, "--output", f"{store}/scored")
    assert (tmp_path / "scored/_SUCCESS").exists()
    assert "check the scheme" in run(*predict, "--output", "nowhere:/scored", code=1)
    assert not list(tmp_path.glob("*:"))
