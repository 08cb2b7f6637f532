"""What every command shares: the options that reach a server, and printing as JSON or not."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from ballast import _terminal
from ballast._client import DEFAULT_TARGET, Client
from ballast._route import Tls
from ballast._version import __version__

Device = Annotated[str | None, typer.Option(help="Such as cuda:1.")]

_RETRY_SECONDS = 2.0


def _option(text: str, variable: str, *names: str) -> Any:
    return typer.Option(*names, help=text, envvar=variable, rich_help_panel="Connection")


@dataclasses.dataclass(frozen=True)
class _Shared:
    """Options that may stand before or after the command's name."""

    server: Annotated[
        str, _option("HOST:PORT, unix:PATH, dns:///HOST:PORT, or a list of them.", "BALLAST_SERVER")
    ] = DEFAULT_TARGET
    token: Annotated[str | None, _option("A bearer token.", "BALLAST_TOKEN")] = None
    tls: Annotated[bool, _option("Use TLS, as --ca or --cert do.", "BALLAST_TLS", "--tls")] = False
    ca: Annotated[Path | None, _option("The authority to trust, as PEM.", "BALLAST_CA")] = None
    cert: Annotated[Path | None, _option("A certificate for mutual TLS.", "BALLAST_CERT")] = None
    key: Annotated[Path | None, _option("The key of --cert.", "BALLAST_KEY")] = None
    timeout: Annotated[float, _option("Seconds to wait for progress.", "BALLAST_TIMEOUT")] = 300.0
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False

    def connect(self) -> Client:
        secure = self.tls or any((self.ca, self.cert, self.key))
        return Client(
            [target.strip() for target in self.server.split(",")],
            token=self.token and self.token.strip(),
            tls=secure and Tls(self.ca, self.cert, self.key),
            timeout=self.timeout,
            retry_for=_RETRY_SECONDS,
        )


@dataclasses.dataclass(frozen=True)
class Invocation:
    """A command's first argument."""

    client: Client
    server: str
    as_json: bool

    def report(self, data: object, *readable: Table | str) -> None:
        """Prints the command's result, in one form or the other."""
        if self.as_json:
            print(json.dumps(data, indent=2, default=dataclasses.asdict))
            return
        for content in readable:
            _terminal.show(content)


def _with_shared_options(function: Callable[..., None], skip: int) -> Callable[..., None]:
    """`function` for Typer: without its first `skip` parameters, and with those of `_Shared`."""
    own = list(inspect.signature(function).parameters.values())[skip:]
    shared = inspect.signature(_Shared).parameters

    @functools.wraps(function)
    def wrapper(typer_context: typer.Context, **arguments: Any) -> None:
        given = typer_context.ensure_object(dict)
        for name in shared:
            value, source = arguments.pop(name), typer_context.get_parameter_source(name)
            if name not in given or (source is not None and source.name == "COMMANDLINE"):
                given[name] = value
        if typer_context.parent is not None:
            options = _Shared(**given)
            with options.connect() as client:
                function(Invocation(client, options.server, options.as_json), **arguments)

    first = inspect.Parameter(
        "typer_context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context
    )
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (first, *own, *shared.values())]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ballast {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Manage a Ballast server's weights, and run models on it."""


def make_app(*commands: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_with_shared_options(_root, skip=0))
    for command in commands:
        app.command()(_with_shared_options(command, skip=1))
    return app
