import errno
import io
import pickle

import pytest
import torch

from raywatch.ray_train.loading import failed_to_load


class Custom:
    pass


class Stale(io.FileIO):
    def read(self, *_):
        raise OSError(errno.ESTALE, "Stale file handle")


def unpickle(path):
    with open(path, "rb") as file:
        return pickle.load(file)


def blamed(load, folder):
    """Whether the error of `load` is put down to a checkpoint that has only `state.pt`, as it is in `folder`."""
    with pytest.raises(Exception) as caught:
        load()
    return failed_to_load(caught.value, [str(folder)], lambda: {"state.pt": (folder / "state.pt").stat().st_size})


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "epoch-1").mkdir()
    torch.save({"weights": torch.ones(5000), "custom": Custom()}, tmp_path / "epoch-1" / "state.pt")
    return tmp_path / "epoch-1" / "state.pt"


@pytest.mark.parametrize("length", [0, 10, 5000, 20_000])
@pytest.mark.parametrize("load", [torch.load, unpickle])
def test_a_broken_file_counts_only_if_it_is_the_checkpoints(saved, tmp_path, load, length):
    content = saved.read_bytes()[:length]
    for folder in ("epoch-1", "copy", "epoch-10"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "state.pt").write_bytes(content + b"\0" * (folder == "epoch-10"))
    assert blamed(lambda: load(saved), saved.parent)
    assert blamed(lambda: load(tmp_path / "copy" / "state.pt"), saved.parent), "after to_directory(path)"
    assert not blamed(lambda: load(tmp_path / "epoch-10" / "state.pt"), saved.parent)


def test_a_sound_checkpoint_is_never_blamed(saved):
    def out_of_memory(storage, location):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    assert not blamed(lambda: torch.load(saved, weights_only=True), saved.parent)
    assert not blamed(lambda: torch.load(saved, out_of_memory, weights_only=False), saved.parent)
    assert not blamed(lambda: torch.load(saved.parent / "misspelt.pt"), saved.parent)
    with Stale(saved) as file:
        assert not blamed(lambda: torch.load(file), saved.parent)


def test_a_broken_safetensors_file_counts(saved):
    from safetensors.torch import load_file

    assert blamed(lambda: load_file(saved), saved.parent)
