"""Train Martens's autoencoder with three optimizers for equal times. A stopped run resumes."""

import pickle
from pathlib import Path

import jax

from benchmarks import arguments, settings
from benchmarks.race import checkpoints, machine
from benchmarks.report import RESULTS, markdown_table
from benchmarks.runner import Runner
from benchmarks.tasks import TASKS

TASK = "martens_autoencoder"


def main() -> None:
    parser = arguments.parser(__doc__)
    parser.add_argument("--saved", type=Path, required=True, help="the checkpoint")
    parser.add_argument("--seconds", type=float, help="for each optimizer")
    args = parser.parse_args()
    task = TASKS[TASK](args.data)
    seconds, chosen = args.seconds or task.seconds, {}
    saved = pickle.loads(args.saved.read_bytes()) if args.saved.exists() else {}
    runners, compilations = {name: Runner(task, name) for name in settings.lineup(TASK)}, {}
    for name, runner in runners.items():
        chosen[name] = settings.best(TASK, name)
        compilations[name] = runner.start(0, chosen[name], seconds)["compile_seconds"]
        runner.budget = seconds
        if name in saved:
            runner.carry, runner.seconds, runner.steps = saved[name]
    for progress in checkpoints(seconds, task.slice_seconds)[1:]:
        for name, runner in runners.items():
            if runner.seconds < progress * seconds:
                print(name, runner.advance(progress), flush=True)
                saved[name] = jax.device_get(runner.carry), runner.seconds, runner.steps
                args.saved.with_suffix(".part").write_bytes(pickle.dumps(saved))
                args.saved.with_suffix(".part").replace(args.saved)
    rows = []
    for name, runner in runners.items():
        passes = runner.steps * chosen[name]["batch_size"] / task.num_examples
        figures = *task.scores(runner.carry.params).values(), passes
        cells = *(f"{each:.3g}" for each in figures), round(runner.seconds)
        rows.append([name, settings.describe(chosen[name]), *cells, f"{compilations[name]:.3g}"])
    header = ["Contestant", "Settings", "Error", "Test error", "Passes", "Seconds"]
    table = markdown_table([*header, "Compilation, s"], rows)
    page = f"# Martens's autoencoder\n\nOne seed, interleaved, on {machine()}.\n\n{table}\n"
    (RESULTS / "martens.md").write_text(page)


if __name__ == "__main__":
    main()
