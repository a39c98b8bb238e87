"""API keys, and the sign-ins that browsers hold in their place. Only hashes are stored.

The secrets are 256 random bits, so a fast hash is enough.
"""

import hashlib
import secrets
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.orm import Session

from narrowcast.client.resources import Access
from narrowcast.errors import InputError
from narrowcast.service.storage.database import clock, now
from narrowcast.service.storage.queries import find
from narrowcast.service.storage.tables import KeyRow, SignInRow

SIGN_IN_LIFETIME = timedelta(days=14)
_VALID_KEYS = sa.select(KeyRow).where(KeyRow.revoked_at.is_(None))


def create_key(session: Session, name: str, access: Access) -> tuple[KeyRow, str]:
    """The key's record, and its secret, which cannot be had again."""
    if not name.strip() or not name.isprintable():
        raise InputError(f"a key's name must be printable text, such as ci, but it is {name!r}")
    secret = f"nc_{secrets.token_urlsafe(32)}"
    key = KeyRow(name=name, access=access, secret_sha256=_hash(secret), created_at=now(session))
    session.add(key)
    return key, secret


def revoke_key(session: Session, key_id: str) -> KeyRow:
    key = find(session, KeyRow, key_id)
    key.revoked_at = key.revoked_at or now(session)
    return key


def all_keys(session: Session) -> list[KeyRow]:
    return list(session.scalars(sa.select(KeyRow).order_by(KeyRow.id)))


def has_keys(session: Session) -> bool:
    return session.scalar(_VALID_KEYS.limit(1)) is not None


def has_had_keys(session: Session) -> bool:
    return session.scalar(sa.select(KeyRow.id).limit(1)) is not None


def key_by_secret(session: Session, secret: str) -> KeyRow | None:
    return session.scalar(_VALID_KEYS.where(KeyRow.secret_sha256 == _hash(secret)))


def sign_in(session: Session, key: KeyRow) -> str:
    token, time = secrets.token_urlsafe(32), now(session)
    session.execute(sa.delete(SignInRow).where(SignInRow.expires_at < time))
    session.add(
        SignInRow(token_sha256=_hash(token), key_id=key.id, expires_at=time + SIGN_IN_LIFETIME)
    )
    return token


def sign_out(session: Session, token: str) -> None:
    session.execute(sa.delete(SignInRow).filter_by(token_sha256=_hash(token)))


def key_by_token(session: Session, token: str) -> KeyRow | None:
    return session.scalar(
        _VALID_KEYS.join(SignInRow).where(
            SignInRow.token_sha256 == _hash(token), SignInRow.expires_at > clock(session)
        )
    )


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
