"""Race descent against steps with products at large batch sizes, to see where products pay."""

from contextlib import ExitStack
from statistics import median

from benchmarks import arguments
from benchmarks.report import RESULTS, markdown_table
from benchmarks.worker import Worker

SIZES = {"autoencoder": (2500, 10_000), "classifier": (1024,), "transformer": (128,)}
ENTRIES = {
    "kronecker_descent": ("kronecker_descent", {}),
    "hessian_free": ("hessian_free_decay", {}),
    "hessian_free with 2 CG iterations": ("hessian_free_decay", {"cg_iterations": 2}),
}
SLICES = 4


def last_points(workers: list[Worker], batch_size: int, seed: int) -> list[tuple[float, float]]:
    """Return each entry's steps and first score after the task's time."""
    for worker, (_, options) in zip(workers, ENTRIES.values(), strict=True):
        worker.start(seed, {"batch_size": batch_size, **options})
    for done in range(1, SLICES + 1):
        points = [worker.advance(done / SLICES) for worker in workers]
    return [(steps, score) for _, steps, score, *_ in map(dict.values, points)]


def main() -> None:
    parser = arguments.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    rows = []
    for task, sizes in SIZES.items():
        with ExitStack() as stack:
            started = (Worker(task, name, args.data, None) for name, _ in ENTRIES.values())
            workers = [stack.enter_context(worker) for worker in started]
            for size in sizes:
                runs = [last_points(workers, size, seed) for seed in range(args.seeds)]
                medians = (map(median, zip(*e, strict=True)) for e in zip(*runs, strict=True))
                cells = (f"{score:.3g} in {steps:.0f} steps" for steps, score in medians)
                rows.append([task, f"{size:,}", *cells])
                print(*rows[-1], sep="  ", flush=True)
    method = f"The training score after each task's time, with decay. Seeds: {args.seeds}."
    table = markdown_table(["Task", "Batch", *ENTRIES], rows)
    (RESULTS / "batch_sizes.md").write_text(f"# Batch sizes\n\n{method}\n\n{table}\n")


if __name__ == "__main__":
    main()
