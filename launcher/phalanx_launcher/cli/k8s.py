"""`phalanx k8s`."""

from argparse import ArgumentParser

from phalanx_launcher.k8s.gang import command as controller
from phalanx_launcher.k8s.render import command as render


def register(parser: ArgumentParser) -> None:
    parser.description = "Run jobs on Kubernetes."
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    render.register(commands.add_parser("render", help="write a JobSet, with all that its pods need"))
    controller.register(commands.add_parser("controller", help="admit whole gangs, and place them by topology"))
