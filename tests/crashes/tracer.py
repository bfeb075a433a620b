"""Runs a function in a forked process, and holds it before each system call that changes a file.

The child installs a seccomp filter that hands those calls to its parent, which lets them through
one at a time. So it sees the writes of every library and thread, Arrow's too. It needs Linux 5.5.
"""

import contextlib
import ctypes
import fcntl
import os
import platform
import select
import signal
import socket
import struct
import sys
import tempfile
import time
import traceback
from pathlib import Path

TIMEOUT = 300  # seconds; the first run compiles kernels

# Each call's number on x86-64 and on AArch64, and where its target is: the arguments that hold
# a descriptor and a path relative to it. A kill at `fsync` would repeat the kill at the next call.
CALLS = {
    "open": (2, None, None, 0),
    "creat": (85, None, None, 0),
    "openat": (257, 56, 0, 1),
    "write": (1, 64, 0, None),
    "writev": (20, 66, 0, None),
    "pwrite": (18, 68, 0, None),
    "pwritev": (296, 70, 0, None),
    "pwritev2": (328, 287, 0, None),
    "sendfile": (40, 71, 0, None),
    "copy_file_range": (326, 285, 2, None),
    "truncate": (76, 45, None, 0),
    "ftruncate": (77, 46, 0, None),
    "fallocate": (285, 47, 0, None),
    "flock": (73, 32, 0, None),
    "mkdir": (83, None, None, 0),
    "mkdirat": (258, 34, 0, 1),
    "rename": (82, None, None, 1),
    "renameat": (264, 38, 2, 3),
    "renameat2": (316, 276, 2, 3),
    "link": (86, None, None, 1),
    "linkat": (265, 37, 2, 3),
    "symlink": (88, None, None, 1),
    "symlinkat": (266, 36, 1, 2),
    "unlink": (87, None, None, 0),
    "unlinkat": (263, 35, 0, 1),
    "rmdir": (84, None, None, 0),
}
_COLUMN, _SECCOMP = {"x86_64": (0, 317), "aarch64": (1, 277)}.get(platform.machine(), (0, None))
_NAMES = {row[_COLUMN]: name for name, row in CALLS.items() if row[_COLUMN] is not None}
SUPPORTED = sys.platform == "linux" and _SECCOMP is not None

# From linux/seccomp.h, linux/prctl.h and linux/fcntl.h
_NOTICE, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_SET_FILTER, _NEW_LISTENER, _ALLOW, _NOTIFY = 1, 8, 0x7FFF0000, 0x7FC00000
_NO_NEW_PRIVILEGES, _WORKING_FOLDER = 38, -100


class Traced:
    """A process that runs `function()` in `folder`, and moves only as `advance` lets it.

    Attributes:
        calls: The calls within the folder that it has reached, as in "rename run/manifest.json".
        status: Its exit status, once it has ended.
    """

    def __init__(self, function, folder):
        self.calls, self.status = [], None
        self._folder, self._held = folder.resolve(), None
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            _child(function, folder, theirs, self._output)
        theirs.close()
        with ours:
            descriptors = socket.recv_fds(ours, 1, 1)[1]
        assert descriptors, self.output
        self._listener, self._ended = descriptors[0], os.pidfd_open(self._pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._output.close()
        os.close(self._listener)
        os.close(self._ended)

    @property
    def output(self):
        """What it has written to stdout and stderr."""
        self._output.seek(0)
        return self._output.read()

    def advance(self, until=None):
        """Run until it is about to make call number `until`, has ended, or waits for a lock."""
        deadline = time.monotonic() + TIMEOUT
        while self.status is None and (until is None or len(self.calls) <= until):
            self._release()
            ready = select.select([self._ended, self._listener], [], [], 0.02)[0]
            if self._ended in ready:
                self._reap()
            elif ready:
                self._receive()
            elif self._waits_for_a_lock():
                return
            assert time.monotonic() < deadline, f"it hangs after {self.calls[-1:]}"

    def kill(self):
        """Send SIGKILL. The call at which it is held never happens."""
        if self.status is None:
            os.kill(self._pid, signal.SIGKILL)
            self._reap()

    def _reap(self):
        self.status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def _receive(self):
        notice = bytearray(_NOTICE.size)
        with contextlib.suppress(FileNotFoundError):  # It is exiting.
            fcntl.ioctl(self._listener, _RECEIVE, notice)
            self._held, _, _, number, _, _, *arguments = _NOTICE.unpack(notice)
            name = _NAMES[number]
            flags = arguments[CALLS[name][3] + 1] if name.startswith("open") else os.O_CREAT
            if flags & (os.O_CREAT | os.O_TRUNC):
                target = self._target(name, arguments)
                if target.is_relative_to(self._folder):
                    self.calls.append(f"{name} {target.relative_to(self._folder)}")

    def _release(self):
        if self._held is not None:
            with contextlib.suppress(FileNotFoundError):
                fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._held, 0, 0, _CONTINUE))
            self._held = None

    def _target(self, name, arguments):
        process, (descriptor, path) = Path(f"/proc/{self._pid}"), CALLS[name][2:]
        number = (
            _WORKING_FOLDER if descriptor is None else ctypes.c_int(arguments[descriptor]).value
        )
        base = (process / ("cwd" if number == _WORKING_FOLDER else f"fd/{number}")).readlink()
        if path is None:
            return base
        with (process / "mem").open("rb", buffering=0) as memory:
            text = os.pread(memory.fileno(), 4096, arguments[path]).partition(b"\0")[0]
        return base / os.fsdecode(text)

    def _waits_for_a_lock(self):
        rows = (line.split() for line in Path("/proc/locks").read_text().splitlines())
        return any(row[1] == "->" and row[5] == str(self._pid) for row in rows)


def _child(function, folder, parent, output):
    status = 1
    try:
        os.chdir(folder)
        sys.stdout = sys.stderr = output
        listener = _install_filter()
        socket.send_fds(parent, [b"!"], [listener])
        os.close(listener)
        function()
        status = 0
    except SystemExit as exit_:
        status = exit_.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        output.flush()
        os._exit(status)


def _install_filter():
    """Returns the descriptor on which the calls arrive."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    program = [(load_number, 0, 0, 0)]
    for number in _NAMES:
        program += [(jump_if_equal, 0, 1, number), (give, 0, 0, _NOTIFY)]
    program.append((give, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if (listener := libc.syscall(_SECCOMP, _SET_FILTER, _NEW_LISTENER, header)) < 0:
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
    return listener
