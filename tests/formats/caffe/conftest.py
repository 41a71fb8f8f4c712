import pytest


@pytest.fixture
def write(tmp_path):
    """Puts text in net.prototxt, or bytes in net.caffemodel, and returns the path."""

    def write(content, name=None):
        is_text = isinstance(content, str)
        path = tmp_path / (name or ("net.prototxt" if is_text else "net.caffemodel"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if is_text else content)
        return path

    return write


@pytest.fixture
def targets(tmp_path):
    return tmp_path / "saved.prototxt", tmp_path / "saved.caffemodel"
