"""Compiled kernels on disk.

An entry is named by a hash of all that went into it, and appears by an atomic rename. So any number of processes
can share the folder with no lock: at worst two compile the same kernel. An entry is the cubin followed by its
SHA-256, and one that fails that check is rebuilt.
"""

import contextlib
import functools
import hashlib
import os
import re
import uuid
import warnings
from pathlib import Path

from .compiler import OPTIONS, CompileError, compile_source, nvrtc_version
from .render import Program, headers

DIGEST_BYTES = hashlib.sha256().digest_size


def cache_dir() -> Path:
    chosen = os.environ.get("FUSEDFP8_CACHE_DIR")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fusedfp8")).expanduser()


def is_strict() -> bool:
    return _switch("FUSEDFP8_STRICT")


def entry_path(source: Program) -> Path:
    # `#line` holds the path of an op's file, which differs between the machines that share a cache.
    text = re.sub(r"(?m)^#line .*$", "", source.text)
    key = hashlib.sha256(repr((nvrtc_version(), OPTIONS, headers(), text)).encode()).hexdigest()
    return cache_dir() / f"{source.name}-{key[:24]}.cubin"


def read_entry(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    cubin, digest = entry[:-DIGEST_BYTES], entry[-DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def cubin_for_launch(source: Program) -> bytes:
    """A kernel that is needed now. A cache that cannot be written costs only a warning."""
    path = entry_path(source)
    cubin = read_entry(path)
    if cubin is None and is_strict():
        raise CompileError(
            f"FUSEDFP8_STRICT forbids compiling {source.name}, which is not in {path.parent}: precompile it"
        )
    try:
        if cubin is None:
            cubin = compile_source(source).cubin
            _write_entry(path, cubin)
        _keep_source(path, source)
    except OSError as error:
        if cubin is None:
            raise
        _warn_unwritable(path.parent, error.strerror)
    return cubin


def ensure_cached(source: Program) -> bool:
    """Put a kernel in the cache, or raise. Returns whether it had to be compiled."""
    path = entry_path(source)
    missing = read_entry(path) is None
    if missing:
        _write_entry(path, compile_source(source).cubin)
    _keep_source(path, source)
    return missing


def _switch(name: str) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return value == "1"


def _write_entry(path: Path, cubin: bytes) -> None:
    _write(path, cubin + hashlib.sha256(cubin).digest())


def _keep_source(path: Path, source: Program) -> None:
    if _switch("FUSEDFP8_KEEP_SOURCE"):
        for name, text in {path.with_suffix(".cu").name: source.text, **headers()}.items():
            _write(path.parent / name, text.encode())


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not `tempfile`: its files are private, and an image's cache is read by another user.
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@functools.cache
def _warn_unwritable(folder: Path, reason: str) -> None:
    warnings.warn(
        f"fusedfp8 cannot write to {folder} ({reason}), so each process compiles its own kernels", stacklevel=2
    )
