"""What the commands about a server's jobs, models and datasets share."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from narrowcast.cli.options import AsJson, option
from narrowcast.errors import InputError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from narrowcast.client import Client

Collection = Literal["jobs", "models", "datasets"]
LOCAL_SERVER = "http://127.0.0.1:8000"
Id = Annotated[str, typer.Argument(metavar="ID")]
Limit = Annotated[int, typer.Option(min=1, help="The most to print.")]
WithTag = Annotated[str | None, option("TAG", "Only those with this tag.")]
Server = Annotated[
    str, option("URL", "Its key comes from NARROWCAST_API_KEY.", envvar="NARROWCAST_SERVER")
]


def connect(server: str) -> "Client":
    from narrowcast.client import Client

    return Client(server)


def print_records(records: Iterable["BaseModel"]) -> None:
    print(json.dumps([record.model_dump(mode="json") for record in records]))


def whole_id(client: "Client", collection: Collection, given: str) -> str:
    """A job may be named by the short id that the dashboard and the downloads show."""
    from narrowcast.client.resources import SHORT_ID_LENGTH

    if collection != "jobs" or len(given) != SHORT_ID_LENGTH:
        return given
    found = [job.id for job in client.jobs(id=given)]
    if len(found) > 1:
        raise InputError(f"{given} is the short id of {' and '.join(found)}: give one of those")
    return found[0] if found else given


def add_tag_and_delete(app: typer.Typer, collection: Collection) -> None:
    noun = collection.removesuffix("s")

    @app.command(help=f"Add or remove a {noun}'s tags. Retention spares a {noun} that has any.")
    def tag(
        record_id: Id,
        tags: Annotated[list[str], typer.Argument(metavar="TAG...")],
        remove: Annotated[bool, typer.Option("--remove", help="Take these tags away.")] = False,
        server: Server = LOCAL_SERVER,
        as_json: AsJson = False,
    ) -> None:
        with connect(server) as client:
            record_id = whole_id(client, collection, record_id)
            kept = client.tag(collection, record_id, **{"remove" if remove else "add": tags})
        text = f"Tags of {noun} {record_id}: {', '.join(kept) or 'none'}"
        print(json.dumps({"tags": kept}) if as_json else text)

    @app.command(help=f"Delete {collection}, for good. It stops at the first that is refused.")
    def delete(
        record_ids: Annotated[list[str], typer.Argument(metavar="ID...")],
        server: Server = LOCAL_SERVER,
        as_json: AsJson = False,
    ) -> None:
        with connect(server) as client:
            ids = list(dict.fromkeys(whole_id(client, collection, each) for each in record_ids))
            for each in ids:
                client.delete(collection, each)
                if not as_json:
                    print(f"Deleted {noun} {each}.")
        if as_json:
            print(json.dumps({"deleted": ids}))
