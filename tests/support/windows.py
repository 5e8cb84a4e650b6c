"""Shows the pack's code the system as Windows would: its branches run, and POSIX's calls are gone.

Other packages see the real system, since their builds for Linux need it. So this finds what our
own code assumes, and nothing of what Ray, torch or ComfyUI do on Windows.
"""

import builtins
import contextlib
import errno
import glob
import mmap
import os
import shutil
import sys
import types

_ABSENT = {
    "mmap": "MADV_ MAP_ PROT_",
    "os": "fork register_at_fork killpg getpg setsid getuid geteuid sched_ sysconf pread posix_ "
    "memfd_",
    "select": "poll epoll",
    "signal": "SIGKILL SIGHUP SIGSTOP SIGALRM SIGUSR alarm pthread_",
    "socket": "AF_UNIX",
}
"""By the beginnings of their names."""
_MEMFD_CREATE = getattr(os, "memfd_create", None)
"""A test may take it from `os`."""


class _Mapping(mmap.mmap):
    """Windows' memory with a `tagname`, which any process can open until the last has ended."""

    def __new__(cls, descriptor, size, tagname=None, **options):
        if tagname:
            descriptor = _open_tagged(tagname, size)
        return super().__new__(cls, descriptor, size, **options)


def _open_tagged(name, size):
    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(f"/memfd:{name}"):
                return os.open(link, os.O_RDWR)
    descriptor = _MEMFD_CREATE(name)
    os.ftruncate(descriptor, size)
    return descriptor


_REPLACED = {
    "mmap": {"mmap": _Mapping},
    "multiprocessing": {"get_all_start_methods": lambda: ["spawn"]},
    "os": {"name": "nt"},
    "sys": {"platform": "win32"},
    # Ray's build for Linux still needs a short path for its sockets, which we then do not choose.
    "tempfile": {"gettempdir": lambda: "/tmp"},
}
_NO_SUCH_MODULE = {"fcntl", "grp", "pty", "pwd", "resource", "termios"}
_STANDARD_LIBRARY = (os.path.dirname(os.__file__), "<frozen")


def environment(folder):
    """The variables under which a process, and all that it starts, see Windows."""
    shutil.copy(__file__, folder / "sitecustomize.py")
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(folder)])
    return {"PYTHONPATH": paths, "SHARDWEAVE_STAGE_THROUGH_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}


class _Module(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith(tuple(_ABSENT.get(self.__name__, "").split())):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r} on Windows")
        replaced = _REPLACED.get(self.__name__, {})
        return replaced[name] if name in replaced else getattr(sys.modules[self.__name__], name)


def _is_ours(variables):
    return f"{os.sep}sharding{os.sep}" in (variables.get("__file__") or "")


def _called_by_us():
    frame = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith(_STANDARD_LIBRARY):
        if "site-packages" in frame.f_code.co_filename:
            return False
        frame = frame.f_back
    return frame is not None and _is_ours(frame.f_globals)


def _in_use(path, folder_descriptor):
    """By this process: as an open file, or as its working folder."""
    if folder_descriptor not in (None, -1):
        path = os.path.join(os.readlink(f"/proc/self/fd/{folder_descriptor}"), path)
    links = ["/proc/self/cwd", *(f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))]
    held = {os.path.realpath(link) for link in links if link == links[0] or os.path.isfile(link)}
    return not os.path.islink(path) and os.path.realpath(path) in held


def _audit(event, arguments):
    if event == "open":
        if str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm/")) and _called_by_us():
            raise FileNotFoundError(errno.ENOENT, "Windows has no such folder", arguments[0])
    elif event in ("os.fork", "os.symlink") and _called_by_us():
        raise PermissionError(errno.EPERM, f"Windows allows no {event}")
    elif event in ("os.remove", "os.rmdir") and _called_by_us():
        # `TemporaryFile` unlinks its open file here, and has a way of its own on Windows.
        unnamed = sys._getframe(1).f_code.co_name == "opener"
        if not unnamed and _in_use(*arguments):
            raise PermissionError(errno.EACCES, "It is being used by a process", arguments[0])


def _pretend():
    real_import = builtins.__import__

    def import_as_on_windows(name, globals=None, locals=None, fromlist=(), level=0):
        if level == 0 and globals and _is_ours(globals):
            if name in _NO_SUCH_MODULE:
                raise ModuleNotFoundError(f"No module named {name!r} on Windows")
            if name in _ABSENT or name in _REPLACED:
                real_import(name)
                return _Module(name)
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_as_on_windows
    sys.addaudithook(_audit)


if __name__ == "sitecustomize":
    _pretend()
