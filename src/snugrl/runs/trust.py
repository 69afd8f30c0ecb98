"""Signs the code that this user gives to a run, so that code which came with a folder does not run unasked.

Who owns a file proves nothing, since a copy belongs to whoever unpacked it. So a run signs each name, file and pickle
with a key that stays in the user's state directory. No signature covers the folder's path, so the folder can move.
"""

from __future__ import annotations

import hashlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugrl.algorithms.resolve import CODE_CLASSES, CODE_LISTS, ENV_KEYS, OPPONENTS
from snugrl.config.calls import split_call
from snugrl.config.policies import split_policy_key
from snugrl.config.references import UserCode, is_code
from snugrl.config.schedules import FUNCTION_PREFIX
from snugrl.errors import InputError

_CODE_KEYS = (*ENV_KEYS, *CODE_LISTS, *CODE_CLASSES, OPPONENTS)
_KEY_BYTES = 32
_MAX_LISTED = 5


@dataclass(frozen=True)
class Consent:
    """What the user allows when a stored run is opened. By default, only their own code, unchanged."""

    trust_code: bool = False
    allow_changes: bool = False
    keep_code: bool = False
    """Go on with the run's own copies, whatever has been edited since. A sweep's runs must all have one code."""


DEFAULT_CONSENT = Consent()


def code_keys(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Those of these dotted keys that may name user code."""
    return {key: value for key, value in flat.items() if split_policy_key(key)[1] in _CODE_KEYS}


def code_references(flat: Mapping[str, Any]) -> list[str]:
    """The references to user code among these dotted keys."""
    values = code_keys(flat).values()
    names = (name for value in values for name in (value if isinstance(value, list | tuple | dict) else [value]))
    schedules = [value for value in flat.values() if isinstance(value, str) and value.startswith(FUNCTION_PREFIX)]
    return [split_call(name)[0] for name in names if isinstance(name, str) and is_code(name)] + schedules


def claims_to_sign(names: Iterable[str], code: UserCode) -> list[str]:
    """A text to sign for each name, pickle and file that would run. Its first line is what messages show."""
    claims = list(filter(is_code, names))
    for name, pickled in code.objects.items():
        claims.append(f"code/{name}.pkl\n{hashlib.sha256(pickled).hexdigest()}")
    for path, source in code.sources.items():
        claims.append(f"{path}\n{hashlib.sha256(source.text).hexdigest()} {source.modules} {source.entry}")
    return claims


def signatures(claims: Collection[str]) -> list[str]:
    """The HMAC of each claim. Empty if no key can be stored: the run still trains, and needs trust later."""
    key = _signing_key() if claims else None
    return [hmac.digest(key, claim.encode(errors="surrogatepass"), "sha256").hex() for claim in claims] if key else []


def require_signed(claims: Collection[str], signed: Collection[str], folder: Path, consent: Consent) -> None:
    if consent.trust_code:
        return
    expected = dict(zip(claims, signatures(claims), strict=False))
    unsigned = list(dict.fromkeys(claim.partition("\n")[0] for claim in claims if expected.get(claim) not in signed))
    if unsigned:
        more = f"\n  and {len(unsigned) - _MAX_LISTED} more" if len(unsigned) > _MAX_LISTED else ""
        raise InputError(
            f"{folder} brings or names code that would run with your rights:\n"
            + "\n".join(f"  {name}" for name in unsigned[:_MAX_LISTED])
            + f"{more}\nIt lacks your signature: it came from another user, another machine or an earlier snugrl, or "
            "was edited there.\nIf you trust it, add --trust-code, or trust_code=True in Python.",
            code="untrusted_code",
        )


def _signing_key() -> bytes | None:
    for folder in _key_folders():
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status, file = folder.lstat(), folder / "signing-key"
            if folder.is_symlink() or status.st_uid != os.getuid() or status.st_mode & 0o022:
                continue  # Someone else could have put a key there.
            if not file.exists():
                _make_key(file)
            if len(key := file.read_bytes()) == _KEY_BYTES:
                return key
    return None


def _key_folders() -> Iterator[Path]:
    with suppress(RuntimeError):  # There is no home.
        state = Path(os.environ.get("XDG_STATE_HOME", ""))
        yield (state if state.is_absolute() else Path.home() / ".local" / "state") / "snugrl"
    with suppress(OSError):
        yield Path(tempfile.gettempdir(), f"snugrl-{os.getuid()}")


def _make_key(file: Path) -> None:
    """Creates the key atomically. If several processes do so at once, the first one's stays."""
    with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as partial, suppress(FileExistsError):
        partial.write(secrets.token_bytes(_KEY_BYTES))
        os.fsync(partial.fileno())
        os.link(partial.name, file)
