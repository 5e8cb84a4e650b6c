"""The pool's temporary folder: under an awkward name, and on a disk that is full."""

import ctypes
import errno
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardweave.sharding.cluster import privacy, temporary
from shardweave.sharding.cluster.pool import Pool
from shardweave.sharding.cluster.transport import DirectTransport
from shardweave.sharding.errors import SetupError
from shardweave.sharding.protocol.messages import Launch

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", ["é", "用户", "o'b"])
def test_ray_gets_a_plain_path_whatever_the_temporary_folder_is_called(monkeypatch, name):
    with tempfile.TemporaryDirectory(dir="/tmp" if os.path.isdir("/tmp") else None) as short:
        (awkward := Path(short, name)).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(awkward))
        monkeypatch.setattr(tempfile, "gettempdir", lambda: str(awkward))
        folder = privacy.make_folder()
        shutil.rmtree(folder)
    assert name not in str(folder)


@pytest.mark.parametrize("has_short_names", [True, False])
def test_a_windows_user_with_an_accent_gets_a_path_in_ascii(monkeypatch, tmp_path, has_short_names):
    own, short, common = (tmp_path / name for name in ("José", "JOS~1", "ProgramData"))
    for folder in (own, short, common):
        folder.mkdir()

    def short_name(path, buffer, _):
        buffer.value = str(short) if has_short_names else path
        return len(buffer.value)

    windows = SimpleNamespace(kernel32=SimpleNamespace(GetShortPathNameW=short_name))
    variables = {"PROGRAMDATA": str(common)}
    system = SimpleNamespace(name="nt", environ=variables, access=os.access, W_OK=os.W_OK)
    monkeypatch.setattr(ctypes, "windll", windows, raising=False)
    monkeypatch.setattr(temporary, "os", system)
    monkeypatch.setattr(temporary, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(temporary, "tempfile", SimpleNamespace(gettempdir=lambda: str(own)))
    assert temporary.place(longest=0) == (short if has_short_names else common)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_is_named_before_ray_starts(monkeypatch, code):
    def refuse(**_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with pytest.raises(SetupError, match=r"The disk that holds .+ is full.*TMPDIR"):
        Pool(DirectTransport).ensure(("cpu",), Launch(comfyui="", flags=b""))
