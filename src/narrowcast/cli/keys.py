"""`narrowcast keys`. These commands work on the database itself, so they need no key."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from narrowcast.cli.options import AsJson, Home, resolve_home
from narrowcast.cli.tables import print_table

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from narrowcast.service.storage.tables import KeyRow

app = typer.Typer(name="keys", help="Manage API keys.", no_args_is_help=True)


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="Who or what the key is for.")] = "default",
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow only reading.")] = False,
    home: Home = None,
    as_json: AsJson = False,
) -> None:
    """Make a key and print it. Only its hash is kept. The server then requires keys."""
    from narrowcast.service.access.keys import create_key

    with _transaction(home) as session:
        key, secret = create_key(session, name, "read-only" if read_only else "read-write")
    if as_json:
        print(json.dumps(_describe(key) | {"key": secret}))
    else:
        print(f"Created the {key.access} key {key.id}. It is shown only once:", file=sys.stderr)
        print(secret)


@app.command("list")
def list_keys(home: Home = None, as_json: AsJson = False) -> None:
    """List the keys, revoked ones included."""
    from narrowcast.service.access.keys import all_keys

    with _transaction(home) as session:
        keys = [_describe(key) for key in all_keys(session)]
    if as_json:
        print(json.dumps(keys))
    else:
        print_table(["Id", "Name", "Access", "Created", "Revoked"], (k.values() for k in keys))


@app.command()
def revoke(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="From `keys list`.")],
    home: Home = None,
    as_json: AsJson = False,
) -> None:
    """Revoke a key at once, and sign out the browsers that used it."""
    from narrowcast.service.access.keys import revoke_key

    with _transaction(home) as session:
        key = revoke_key(session, key_id)
    print(json.dumps(_describe(key)) if as_json else f"Revoked the key {key.id}.")


@contextmanager
def _transaction(home: Path | None) -> Iterator["Session"]:
    from narrowcast.errors import InputError
    from narrowcast.service.settings import load_settings
    from narrowcast.service.storage.database import Database, database_url
    from narrowcast.service.storage.schema import migrate

    settings = load_settings(resolve_home(home))
    url = database_url(settings)
    is_chosen = home is not None or settings.database_url is not None
    if is_chosen and url.get_backend_name() == "sqlite" and not Path(str(url.database)).is_file():
        raise InputError(
            f"there is no database at {url.database}: give the server's --home or "
            "NARROWCAST_DATABASE_URL, or make a new one with `narrowcast migrate`"
        )
    migrate(settings, upgrade=False)
    with closing(Database(url)) as database, database.write() as session:
        yield session


def _describe(key: "KeyRow") -> dict[str, str | None]:
    return {
        "id": key.id,
        "name": key.name,
        "access": key.access,
        "created_at": key.created_at.isoformat(timespec="seconds"),
        "revoked_at": key.revoked_at.isoformat(timespec="seconds") if key.revoked_at else None,
    }
