"""The flags of `trialyard destinations` and `trialyard deliveries`."""

from typing import Annotated, Literal
from uuid import UUID

import typer
from typer import Argument, Option

from trialyard.cli.commands.flags import Json

destinations = typer.Typer(no_args_is_help=True, help="Register webhooks and Gateway hosts for final evaluations.")
deliveries = typer.Typer(no_args_is_help=True, help="List, replay and discard deliveries.")
commands = typer.Typer()
commands.add_typer(destinations, name="destinations")
commands.add_typer(deliveries, name="deliveries")

_URL_HELP = "Or - to read it from the terminal or stdin, if it holds a credential."
_Benchmarks = Annotated[list[str] | None, Option("--benchmark", metavar="NAME", help="Only evaluations of these.")]
_States = Annotated[list[str] | None, Option("--state", metavar="STATE", help="Only completed, failed or cancelled.")]
_PublicKey = Annotated[str | None, Option(help="A Gateway host's. Its secret key is read from the terminal or stdin.")]
_Spans = Annotated[bool | None, Option("--spans/--no-spans", help="Send a Gateway host the spans too.")]
_SpansUrl = Annotated[str | None, Option(metavar="URL", help=f"In place of the host's OTLP route. {_URL_HELP}")]
_Push = Annotated[
    bool | None, Option("--push-versions/--no-push-versions", help="Upload a version that a Gateway host lacks.")
]
_OwnSecret = Annotated[bool, Option("--own-secret", help="Read a whsec_ secret from the terminal or stdin.")]
_DeliveryId = Annotated[int, Argument(metavar="DELIVERY_ID", min=0)]


@destinations.command("add")
def add_destination(
    name: str,
    url: Annotated[str, Argument(help=_URL_HELP)],
    kind: Annotated[Literal["webhook", "gateway"], Option(help="What is at the URL.")] = "webhook",
    benchmarks: _Benchmarks = None,
    states: _States = None,
    own_secret: _OwnSecret = False,
    public_key: _PublicKey = None,
    spans: _Spans = None,
    spans_url: _SpansUrl = None,
    push_versions: _Push = None,
    as_json: Json = False,
) -> None:
    """Register a destination. A webhook's secret is printed, and cannot be shown again."""
    from trialyard.cli import process
    from trialyard.cli.operations import destinations

    if kind == "gateway" and not public_key:
        raise typer.BadParameter("a Gateway host needs --public-key")
    fields = destinations.read_fields(
        {"name": name, "kind": kind, "url": url, "benchmarks": benchmarks, "states": states, "public_key": public_key}
        | {"spans": spans, "spans_url": spans_url, "push_versions": push_versions},
        own_secret=own_secret,
    )
    process.run(lambda settings, _: destinations.add(settings, fields, as_json=as_json))


@destinations.command("list")
def list_destinations(as_json: Json = False) -> None:
    """List destinations, without their secrets."""
    from trialyard.cli import process
    from trialyard.cli.operations import destinations

    process.run(lambda settings, _: destinations.list_all(settings, as_json=as_json))


@destinations.command("change")
def change_destination(
    name: str,
    url: Annotated[str | None, Option("--url", metavar="URL", help=_URL_HELP)] = None,
    benchmarks: _Benchmarks = None,
    all_benchmarks: Annotated[bool, Option("--all-benchmarks", help="Lift the filter.")] = False,
    states: _States = None,
    public_key: _PublicKey = None,
    spans: _Spans = None,
    spans_url: _SpansUrl = None,
    no_spans_url: Annotated[bool, Option("--no-spans-url", help="Go back to the host's OTLP route.")] = False,
    push_versions: _Push = None,
) -> None:
    """Change a destination. A new URL of a Gateway host needs --public-key too."""
    from trialyard.cli import process
    from trialyard.cli.operations import destinations

    if (benchmarks and all_benchmarks) or (spans_url and no_spans_url):
        raise typer.BadParameter("a setting cannot be given and lifted at once")
    fields = destinations.read_fields(
        {"url": url, "benchmarks": benchmarks, "states": states, "public_key": public_key}
        | {"spans": spans, "spans_url": spans_url, "push_versions": push_versions}
    )
    fields |= {field: None for field, lifted in (("benchmarks", all_benchmarks), ("spans_url", no_spans_url)) if lifted}
    if not fields:
        raise typer.BadParameter("give something to change")
    process.run(lambda settings, _: destinations.change(settings, name, fields))


@destinations.command("disable")
def disable_destination(name: str) -> None:
    """Give a destination no new deliveries, and let those that it has wait."""
    from trialyard.cli import process
    from trialyard.cli.operations import destinations

    process.run(lambda settings, _: destinations.change(settings, name, {"enabled": False}))


@destinations.command("enable")
def enable_destination(name: str) -> None:
    """Deliver to a disabled destination again."""
    from trialyard.cli import process
    from trialyard.cli.operations import destinations

    process.run(lambda settings, _: destinations.change(settings, name, {"enabled": True}))


@destinations.command("rotate")
def rotate_secret(
    name: str,
    overlap_sec: Annotated[int | None, Option(min=0, help="How long the old one signs too.  [default: a day]")] = None,
    own_secret: _OwnSecret = False,
) -> None:
    """Give a webhook a new secret, and print it."""
    from trialyard.cli import process
    from trialyard.cli.operations import destinations

    fields = destinations.read_fields({"overlap_sec": overlap_sec}, own_secret=own_secret)
    process.run(lambda settings, _: destinations.rotate(settings, name, fields))


@destinations.command("delete")
def delete_destination(name: str) -> None:
    """Delete a destination, with its deliveries."""
    from trialyard.cli import process
    from trialyard.cli.operations import destinations

    process.run(lambda settings, _: destinations.delete(settings, name))


@deliveries.command("list")
def list_deliveries(
    state: Annotated[Literal["waiting", "retrying", "failed", "delivered"] | None, Option()] = None,
    kind: Annotated[Literal["webhook", "gateway", "trace"] | None, Option()] = None,
    destination: Annotated[str | None, Option(metavar="NAME")] = None,
    evaluation: Annotated[UUID | None, Option(metavar="EVALUATION_ID")] = None,
    limit: Annotated[int, Option(min=1, max=1000, help="How many of the newest.")] = 50,
    as_json: Json = False,
) -> None:
    """List deliveries, with why any of them has not arrived."""
    from trialyard.cli import process
    from trialyard.cli.operations import deliveries

    query = {"state": state, "kind": kind, "destination": destination, "evaluation_id": evaluation, "limit": limit}
    process.run(lambda settings, _: deliveries.list_newest(settings, query, as_json=as_json))


@deliveries.command("send")
def send_evaluation(
    evaluation_id: Annotated[UUID, Argument(metavar="EVALUATION_ID")],
    destination: Annotated[str, Option("--to", metavar="NAME", help="The destination.")],
) -> None:
    """Send a final evaluation to a destination, whatever its filters say."""
    from trialyard.cli import process
    from trialyard.cli.operations import deliveries

    process.run(lambda settings, _: deliveries.send(settings, evaluation_id, destination))


@deliveries.command("replay")
def replay_delivery(
    delivery_id: Annotated[int | None, Argument(metavar="[DELIVERY_ID]", min=0)] = None,
    destination: Annotated[str | None, Option(metavar="NAME", help="All its failed deliveries.")] = None,
) -> None:
    """Try a delivery now, from where it had come to."""
    from trialyard.cli import process
    from trialyard.cli.operations import deliveries

    if delivery_id is not None and destination is None:
        process.run(lambda settings, _: deliveries.replay(settings, delivery_id))
    if destination is not None and delivery_id is None:
        process.run(lambda settings, _: deliveries.replay_failed(settings, destination))
    raise typer.BadParameter("give either a delivery's id or --destination")


@deliveries.command("discard")
def discard_delivery(delivery_id: _DeliveryId) -> None:
    """Give a delivery up, and forget it."""
    from trialyard.cli import process
    from trialyard.cli.operations import deliveries

    process.run(lambda settings, _: deliveries.discard(settings, delivery_id))
