"""The command line. Each command's module is imported only when it is asked for."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from distclip._cli import DEFAULT_FOLDER
from distclip._util.arguments import checked_folder
from distclip._util.wording import printable

BAD_INPUT = 2


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    if given.command == "selftest":
        from distclip._cli import selftest

        return selftest.main()
    try:
        if given.command == "report":
            from distclip._cli.report import report

            return report(given.folder, given.step, given.plot, given.json, given.allow)
        if given.command == "compare":
            from distclip._cli.compare import compare

            return compare(given.reference, given.other, given.steps, given.tolerance, given.json)
        from distclip._cli import run

        words = given.words[given.words[:1] == ["--"] :]
        if not words:
            raise ValueError("Name the script to run, as in `distclip run train.py --epochs 3`.")
        folder = checked_folder("--record", given.record)
        run.require_target(words[0], given.is_module)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"distclip {given.command}: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT
    run.run(folder, not given.no_by_rank, words[0], given.is_module, words[1:])
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="distclip", description="Check and record a training job's gradient clipping.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="run a training script unchanged, and record its gradients",
        usage="%(prog)s [--record FOLDER] [--no-by-rank] (SCRIPT | -m MODULE) [ARGUMENTS ...]",
        description="Run a training script unchanged, and record its gradients. On several ranks, start it as "
        "`torchrun --nproc-per-node 8 -m distclip run train.py`.",
        allow_abbrev=False,
    )
    run.add_argument("--record", metavar="FOLDER", default=DEFAULT_FOLDER, help="default: %(default)s")
    run.add_argument("--no-by-rank", action="store_true", help="save the time that each rank's own norm takes")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    report = commands.add_parser(
        "report",
        help="check the clipping in a record, and find its spikes",
        description="Check the clipping in a record, and find its spikes. The status is 0 if it is verified, "
        "1 if there are findings, 2 on bad input, and 3 if it could not be verified.",
    )
    report.add_argument("folder", metavar="FOLDER", nargs="?", default=DEFAULT_FOLDER, help="default: %(default)s")
    report.add_argument("--step", type=int, metavar="N", help="explain this step of the latest launch")
    report.add_argument("--plot", metavar="FILE", help="draw the latest launch's history, as in norms.png")
    report.add_argument(
        "--allow", action="append", default=[], metavar="KIND", help="accept a finding or a doubt; may be repeated"
    )
    report.add_argument("--json", action="store_true", help="print JSON in place of text")

    compare = commands.add_parser(
        "compare",
        help="check that two runs have the same gradients",
        description="Compare each parameter's gradient norm in the latest launches of two folders. The runs need the "
        "same weights and global batches. The status is 0 if they are the same, 1 if they differ, and 2 on bad input.",
    )
    compare.add_argument("reference", metavar="REFERENCE", help="the record of the run that you trust")
    compare.add_argument("other", metavar="OTHER", help="the record of the run to check")
    compare.add_argument(
        "--steps", type=int, default=10, metavar="N", help="compare the first N steps in common; default: %(default)s"
    )
    compare.add_argument(
        "--tolerance", type=float, default=0.02, metavar="SHARE", help="by which norms may differ; default: %(default)s"
    )
    compare.add_argument("--json", action="store_true", help="print JSON in place of text")

    commands.add_parser("selftest", help="check distclip on this machine's devices")
    return parser
