"""`latenthive node`: runs one node of a Ray cluster."""

from typing import Annotated

import typer


def start_node(
    ip: Annotated[str, typer.Argument(help="This machine's address, as the other nodes reach it.")],
    join: Annotated[str | None, typer.Option(help="HOST:PORT of the head. Without it, this node is the head.")] = None,
    port: Annotated[int, typer.Option(min=1024, max=65535, help="The port on which the head listens.")] = 6380,
    cpus: Annotated[int | None, typer.Option(min=0, help="Cores to offer. Default: all.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="GPUs to offer. Default: all.")] = None,
    metrics_port: Annotated[int | None, typer.Option(min=1024, max=65535, help="Export Prometheus metrics.")] = None,
) -> None:
    """Run a node of a Ray cluster until stopped. Every node and run needs the same RAY_AUTH_TOKEN."""
    from ..services.membership import run_node
    from ..services.ray_node import NodeSpec

    spec = NodeSpec(ip=ip, port=port, head=join, private=False, metrics_port=metrics_port, cpus=cpus, gpus=gpus)
    run_node(spec, lambda message: typer.echo(message, err=True))
