"""Race the contestants on each task, then write the tables and plots to benchmarks/results."""

import subprocess
import sys

from benchmarks import arguments, report
from benchmarks.race import race
from benchmarks.tasks import TASKS


def main() -> None:
    parser = arguments.parser(__doc__)
    arguments.add_selection(parser, [*TASKS, "nist"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--finalists", type=int, help="how many go on after the first seed")
    parser.add_argument("--seconds", type=float, help="in place of each task's own time")
    args = parser.parse_args()
    for task, names in arguments.selection(args):
        race(task, names, args.seeds, args.data, args.kfac_python, args.finalists, args.seconds)
        report.main()
    if "nist" in args.tasks:
        command = [sys.executable, "-m", "benchmarks.nist", "--data", args.data]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
