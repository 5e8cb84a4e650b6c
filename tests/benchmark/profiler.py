"""Runs cProfile on all threads of a process, including those that are running already."""

import cProfile
import ctypes
import sys
import threading
from collections import Counter

_ONE_FOR_ALL_THREADS = sys.version_info >= (3, 12)
_HOOK = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, ctypes.c_int, ctypes.c_void_p)
_profiles = []


def start(on_this_thread=True):
    """From Python 3.12 on, this thread is always counted."""
    _profiles.clear()
    if not _ONE_FOR_ALL_THREADS:
        threading.setprofile(_profile_this_thread)
        _hook_other_threads(_AT_NEXT_CALL)
    if on_this_thread or _ONE_FOR_ALL_THREADS:
        _profile_this_thread()


def stop():
    """Returns each function's calls and its own seconds, by its file, line and name."""
    if not _ONE_FOR_ALL_THREADS:
        threading.setprofile(None)
        _hook_other_threads(None)
    calls = Counter()
    seconds = Counter()
    for profile in _profiles:
        profile.disable()
        for entry in profile.getstats():
            code = entry.code
            is_builtin = isinstance(code, str)
            key = (
                ("", 0, code)
                if is_builtin
                else (code.co_filename, code.co_firstlineno, code.co_name)
            )
            calls[key] += entry.callcount
            seconds[key] += entry.inlinetime
    return calls, seconds


def _profile_this_thread(*_):
    profile = cProfile.Profile()
    _profiles.append(profile)
    profile.enable()
    return 0


_AT_NEXT_CALL = _HOOK(_profile_this_thread)


def _hook_other_threads(hook):
    """Before 3.12, only Python's C interface can set another thread's profile function."""

    def function(name, arguments):
        kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * arguments)
        return kind((name, ctypes.pythonapi))

    this_thread = function("PyThreadState_Get", 0)()
    thread = function("PyInterpreterState_ThreadHead", 1)(function("PyInterpreterState_Get", 0)())
    following = function("PyThreadState_Next", 1)
    set_profile = function("_PyEval_SetProfile", 3)
    while thread:
        if thread != this_thread:
            set_profile(thread, ctypes.cast(hook, ctypes.c_void_p), None)
        thread = following(thread)
