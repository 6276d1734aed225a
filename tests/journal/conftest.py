import pytest


@pytest.fixture(autouse=True)
def registry_home(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWATCH_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
