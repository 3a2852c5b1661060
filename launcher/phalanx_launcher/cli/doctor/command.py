"""The flags of `phalanx doctor`, and what it prints."""

import json
import math
import os
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec

from phalanx_launcher.cli.doctor.checks import NAMES, CheckRunner, JobFlags
from phalanx_launcher.cli.doctor.findings import CheckStatus, Finding
from phalanx_launcher.cli.doctor.redaction import known_secrets, redact
from phalanx_launcher.util.arguments import BACKENDS, PRIVATE_STORE, positive_seconds, shared_store, whole
from phalanx_launcher.util.text import some
from phalanx_train.errors import ExitCode, UsageError
from phalanx_train.protocol.keys import UNNAMED
from phalanx_train.util.escaping import printable

_MAX_DETAIL, _MAX_OUTPUT = 1000, 6000  # characters


def register(parser: ArgumentParser) -> None:
    """Add the flags of `phalanx doctor`."""

    def as_in_a_job(flag: str, default: str | None = None, **options: Any) -> None:
        underscored = flag.replace("-", "_")
        default = os.environ.get(f"PET_{underscored.upper()}", default)
        names = dict.fromkeys([f"--{flag}", f"--{underscored}"])
        parser.add_argument(*names, default=default, help="as given to phalanx-run", **options)

    parser.description = "Check whether a job could run on this node: a line for each check, and the fix if it has one."
    as_in_a_job("rdzv-endpoint", "", metavar="HOST:PORT|URL")
    as_in_a_job("rdzv-id", UNNAMED, metavar="ID")
    as_in_a_job("rdzv-conf", "", metavar="KEY=VALUE,...")
    as_in_a_job("rdzv-backend", "static", type=_backend, metavar="NAME")
    as_in_a_job("master-addr", metavar="HOST")
    as_in_a_job("master-port", type=whole(0, 65535), metavar="PORT")
    as_in_a_job("local-addr", metavar="HOST")
    as_in_a_job("cold-dir", metavar="PATH|URL")
    as_in_a_job("replicas", "2", type=whole(1, 16), metavar="N")
    add = parser.add_argument
    standalone = os.environ.get("PET_STANDALONE", "0") != "0"
    add("--standalone", action="store_true", default=standalone, help="as given to phalanx-run")
    add("--state-size", type=_gibibytes, metavar="GIB", help="the state of one node's workers, which must fit")
    add("--only", type=_names, default=NAMES, metavar="CHECK,...", help=f"some of {', '.join(NAMES)}")
    add("--use-busy-gpus", action="store_true", help="try the GPUs even if something else is using them")
    add("--timeout", type=positive_seconds, default=120, metavar="SECONDS", help="for each check (default 120)")
    add("--json", action="store_true", help="print JSON, with the output of each process that failed")
    parser.set_defaults(run=run)


def _backend(text: str) -> str:
    if text not in BACKENDS:
        raise ArgumentTypeError(f"it must be one of {', '.join(BACKENDS)}")
    return text


def _gibibytes(text: str) -> int:
    try:
        if 0 < (size := float(text)) < 2**30:
            return math.ceil(size * 2**30)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text[:80]!r} is not a number of GiB above 0")


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in NAMES]:
        raise ArgumentTypeError(f"{unknown[0][:80]!r} is not one of {', '.join(NAMES)}")
    return names


def endpoint_of(flags: Namespace) -> str:
    """The store's endpoint. There is no --nnodes here, so a job that names no master is taken to have one node."""
    return shared_store(flags, is_one_node=flags.master_addr is None) or PRIVATE_STORE


def run(flags: Namespace) -> ExitCode:
    """Run the checks, and print their findings. Fails if a job could not run."""
    if sys.platform != "linux":
        raise UsageError(f"phalanx-run needs Linux, and this is {sys.platform}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(ExitCode.FAILURE))  # so that the check under way is cleared up
    endpoint = endpoint_of(flags)
    job = JobFlags(
        endpoint=endpoint,
        job_id=flags.rdzv_id,
        conf=flags.rdzv_conf,
        local_addr=flags.local_addr,
        cold_dir=flags.cold_dir,
        replicas=flags.replicas,
        state_bytes=flags.state_size,
    )
    secrets = set(known_secrets([endpoint, flags.cold_dir or ""], flags.rdzv_conf, os.environ))
    findings = []
    for finding in CheckRunner(job, flags.timeout, flags.use_busy_gpus).findings(flags.only):
        findings.append(finding := _presentable(finding, secrets))
        if not flags.json:
            print(_line(finding), flush=True)
    failed = any(finding.status is CheckStatus.FAILED for finding in findings)
    if flags.json:
        print(json.dumps({"failed": failed, "checks": list(map(msgspec.structs.asdict, findings))}, indent=2))
    else:
        print(f"\n{_summary(findings)}")
    return ExitCode.FAILURE if failed else ExitCode.SUCCESS


def _presentable(finding: Finding, secrets: Collection[str]) -> Finding:
    """The finding with secrets masked and long text cut. Masking comes first: half a secret would not be matched."""
    detail, fix, output = (redact(text, secrets) for text in (finding.detail, finding.fix, finding.output))
    detail = printable(" ".join(detail.split()))
    detail = detail if len(detail) <= _MAX_DETAIL else detail[:_MAX_DETAIL] + " ..."
    return Finding(finding.check, finding.status, detail, printable(fix), output[-_MAX_OUTPUT:])


def _line(finding: Finding) -> str:
    status = finding.status.upper() if finding.status is CheckStatus.FAILED else finding.status
    line = f"{status:<8} {finding.check:<9} {finding.detail}"
    return f"{line}\n{'':<19}fix: {finding.fix}" if finding.fix else line


def _summary(findings: Collection[Finding]) -> str:
    counts = Counter(finding.status for finding in findings)
    parts = [f"{counts[CheckStatus.OK]} ok", some(counts[CheckStatus.WARNING], "warning")]
    parts += [f"{counts[status]} {status}" for status in (CheckStatus.FAILED, CheckStatus.SKIPPED)]
    if left_out := len(set(NAMES) - {finding.check for finding in findings}):
        parts.append(f"{left_out} not asked for")
    verdict = "A job could not run here" if counts[CheckStatus.FAILED] else "Nothing that was checked would stop a job"
    if counts[CheckStatus.SKIPPED] == len(findings):
        verdict = "Nothing was checked"
    return f"{verdict}: {', '.join(parts)}."
