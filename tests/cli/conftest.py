import pytest

from sparknorm.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in this process and in `tmp_path`, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert exit.value.code == code, err
        if err.startswith("error:"):
            assert len(err.splitlines()) <= 2
        return out + err

    return run
