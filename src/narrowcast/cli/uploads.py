"""`narrowcast models` and `narrowcast datasets`: the uploads on a server."""

import itertools
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from narrowcast.cli.options import AsJson, option
from narrowcast.cli.remote import (
    LOCAL_SERVER,
    Id,
    Limit,
    Server,
    WithTag,
    add_tag_and_delete,
    connect,
    print_records,
)
from narrowcast.cli.tables import print_table, printable
from narrowcast.errors.wording import bytes_text

if TYPE_CHECKING:
    from narrowcast.client.resources import Upload


def commands_for(collection: Literal["models", "datasets"]) -> typer.Typer:
    about = f"List, rename, tag and delete a server's {collection}."
    app = typer.Typer(name=collection, help=about, no_args_is_help=True)

    @app.command("list", help=f"List {collection}, newest first.")
    def list_uploads(
        name: Annotated[str | None, option("NAME", "Only the versions of this one.")] = None,
        tag: WithTag = None,
        limit: Limit = 20,
        server: Server = LOCAL_SERVER,
        as_json: AsJson = False,
    ) -> None:
        with connect(server) as client:
            uploads = list(itertools.islice(client.uploads(collection, name=name, tag=tag), limit))
        if as_json:
            print_records(uploads)
        else:
            headings = ["Id", "Uploaded (UTC)", "Name", "Version", "Size", "Tags"]
            print_table(headings, map(_row, uploads))

    @app.command()
    def rename(
        upload_id: Id,
        name: Annotated[str, typer.Argument(metavar="NAME")],
        server: Server = LOCAL_SERVER,
        as_json: AsJson = False,
    ) -> None:
        """Make an upload the next version of NAME, in its jobs too."""
        with connect(server) as client:
            upload = client.rename(collection, upload_id, name)
        text = printable(f"{upload.id} is version {upload.version} of {upload.name}.")
        print(upload.model_dump_json() if as_json else text)

    add_tag_and_delete(app, collection)
    return app


def _row(upload: "Upload") -> list[object]:
    created, size = f"{upload.created_at:%Y-%m-%d %H:%M}", bytes_text(upload.size_bytes)
    return [upload.id, created, upload.name, upload.version, size, ",".join(upload.tags) or None]
