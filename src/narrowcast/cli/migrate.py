"""`narrowcast migrate`."""

from narrowcast.cli.options import Home, resolve_home


def migrate(home: Home = None) -> None:
    """Create the database, or upgrade it to this release."""
    from narrowcast.service.settings import load_settings
    from narrowcast.service.storage import schema

    print(f"The database is at schema {schema.migrate(load_settings(resolve_home(home)))}.")
