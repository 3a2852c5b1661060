"""`phalanx k8s controller`."""

from argparse import ArgumentParser


def register(parser: ArgumentParser) -> None:
    parser.description = "Hold the pods of each GangClaim until all of them fit, and pin them to nodes by topology."
