"""`phalanx report`."""

from argparse import ArgumentParser


def register(parser: ArgumentParser) -> None:
    parser.description = "Draw a run's event logs as a timeline, in one HTML file."
