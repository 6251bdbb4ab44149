"""Parse arguments, call the library, set the exit status: 0 holds, 1 falls short, 2 bad input."""

import atexit
import contextlib
import gc
import itertools
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import dcontrol as dc

from ..errors import Error, InputError, Interrupted, TrainingError
from . import sources
from .cache import keep_compiled_code as _keep_compiled_code

app = typer.Typer(
    help="Train controllers through simulated rollouts, and check their stability margins.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

GainDb = Annotated[float | None, typer.Option(help="Least gain margin, up and down, in dB.")]
PhaseDeg = Annotated[float | None, typer.Option(help="Least phase margin, in degrees.")]
Delay = Annotated[float | None, typer.Option(help="Least delay margin, in seconds.")]
Disk = Annotated[float | None, typer.Option(help="Least disk margin.")]
Ms = Annotated[float | None, typer.Option(help="Largest peak Ms of the sensitivity.")]
Mt = Annotated[float | None, typer.Option(help="Largest peak Mt of its complement.")]
Settled = Annotated[float | None, typer.Option(help="Least share of episodes that settle.")]
SettlingTime = Annotated[float | None, typer.Option(help="Longest settling time, in seconds.")]
Overshoot = Annotated[float | None, typer.Option(help="Largest overshoot, as a share.")]
Offset = Annotated[float | None, typer.Option(help="Largest final error of the goal's signals.")]


@contextlib.contextmanager
def _command() -> Iterator[None]:
    """Turn the library's errors into a line and an exit status."""
    # A command makes millions of objects that it keeps. Looking among them for garbage at Python's
    # usual rate takes a tenth of its time, and freeing them one by one at its exit another tenth.
    gc.set_threshold(200_000, 20, 100)
    atexit.register(gc.freeze)
    _keep_compiled_code()
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        yield
    except Error as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1 if isinstance(error, TrainingError) else 2) from error


def _policy(run: Path) -> "dc.Policy":
    from ..training.folder import POLICY

    if not run.exists():
        raise InputError(f"{run} does not exist. Give a folder that `dcontrol train` wrote.")
    return dc.load(run / POLICY if run.is_dir() else run)


@app.command("list")
def list_tasks() -> None:
    """List the tasks that can be trained by name."""
    for name, point in sources.registered().items():
        summary = (point.load().__doc__ or "").strip().partition("\n")[0]
        typer.echo(f"{name:20}{summary}")


@app.command()
def train(
    task: Annotated[str, typer.Argument(help="A name from `dcontrol list`, or FILE.py:NAME.")],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Default: runs/TASK.")] = None,
    seed: int = 0,
    gain_db: GainDb = None,
    phase_deg: PhaseDeg = None,
    delay: Delay = None,
    disk: Disk = None,
    sensitivity: Ms = None,
    complementary: Mt = None,
    settled: Settled = None,
    settling_time: SettlingTime = None,
    overshoot: Overshoot = None,
    offset: Offset = None,
    floor: Annotated[bool, typer.Option(help="Aim for 6 dB and 35 degrees besides.")] = True,
) -> None:
    """Train a latent LQR, print its margins, and save the run."""
    flags = dict(locals())
    with _command():
        from ..model.requirements import OF_MARGINS, OF_RESPONSE, only
        from ..training.folder import FolderTaken

        name, loaded = sources.short_name(task), sources.load_task(task)
        choices = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        required = only(OF_MARGINS + OF_RESPONSE, flags)
        if not floor:
            required |= {"gain_db": gain_db or 0.0, "phase_deg": phase_deg or 0.0}
        # Only trying a folder tells if it is free: another command may be choosing one right now.
        for folder in [out] if out else choices:
            options = {"require": required, "out": folder, "source": sources.recorded(task, folder)}
            saved = f"Saved the policy, its metrics, a plot and report.html in {folder}"
            try:
                typer.echo(f"{dc.train(loaded, seed=seed, **options)}\n{saved}")
                return
            except FolderTaken:
                if out:
                    raise
            except TrainingError as error:
                typer.echo(f"{error.run}\n{saved}")
                raise
            except Interrupted as stop:
                typer.echo(f"{stop.run}\n{saved}\nInterrupted. Give the same command to resume.")
                raise typer.Exit(130) from stop


@app.command()
def check(
    run: Annotated[Path, typer.Argument(help="A run folder, or a saved policy with --task.")],
    task: Annotated[str | None, typer.Option(help="Check against this task instead.")] = None,
    gain_db: GainDb = None,
    phase_deg: PhaseDeg = None,
    delay: Delay = None,
    disk: Disk = None,
    sensitivity: Ms = None,
    complementary: Mt = None,
    settled: Settled = None,
    settling_time: SettlingTime = None,
    overshoot: Overshoot = None,
    offset: Offset = None,
    fast_mode_radius: Annotated[
        float | None, typer.Option(help="Largest radius of C B K_D.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Save Bode, Nyquist and poles here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check a policy. Exit 0 if all holds, 1 if it falls short, 2 for bad input."""
    flags = dict(locals())
    with _command():
        from ..analysis.margins.result import plain
        from ..model.requirements import OF_MARGINS, OF_RESPONSE, checked, only
        from ..training.run import task_source

        policy = _policy(run)
        source = task or sources.recalled(task_source(run), run)
        loaded, asked = sources.load_task(source), checked(only(OF_RESPONSE, flags), OF_RESPONSE)
        found, evaluation = (
            dc.margins(loaded, policy),
            dc.evaluate(loaded, policy) if asked else None,
        )
        rows = found.verdicts(**only(OF_MARGINS, flags))
        rows += evaluation.verdicts(**asked) if evaluation else []
        short = [row for row in rows if not row.holds]
        messages = [shortfall.message for shortfall in short]
        if plot is not None:
            found.plot(plot)
        if as_json:
            verdict = {"ok": not short, "task": source, "shortfalls": messages}
            verdict["requirements"] = plain([row[:4] for row in rows])
            typer.echo(json.dumps(verdict | found.to_dict(), indent=1))
        else:
            verdict = [f"FAILS: {message}." for message in messages] or ["Holds."]
            typer.echo(
                "\n".join(
                    [f"Task: {source}", *map(str, filter(None, [evaluation])), str(found), *verdict]
                )
            )
    raise typer.Exit(1 if short else 0)


def _columns(text: str) -> list[str | int]:
    return [int(name) if name.strip().isdecimal() else name for name in text.split(",")]


@app.command()
def fit(
    logs: Annotated[list[Path], typer.Argument(help="Log files of one plant.")],
    inputs: Annotated[str, typer.Option(help="Columns, by name or by number from 0: A,B.")],
    outputs: Annotated[str, typer.Option(help="Columns, likewise.")],
    time: Annotated[str | None, typer.Option(help="The column of time stamps.")] = None,
    dt: Annotated[float | None, typer.Option(help="Seconds between samples.")] = None,
    model: Annotated[
        str, typer.Option(help="linear, piecewise, neural, or a plant as FILE.py:NAME.")
    ] = "neural",
    states: Annotated[int | None, typer.Option(help="Default: chosen on held-out data.")] = None,
    angles: Annotated[str | None, typer.Option(help="The outputs that wrap.")] = None,
    seed: int = 0,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Save the model here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Save the held-out free run here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Identify a model from logs, and print its free-run error on held-out data."""
    with _command():
        for path in filter(None, (out, plot)):
            if not path.parent.is_dir() or path.resolve() in map(Path.resolve, logs):
                raise InputError(f"Cannot write {path}: it is a log, or its folder does not exist.")
        u, y, t = _columns(inputs), _columns(outputs), None if time is None else _columns(time)[0]
        read = [dc.read_log(path, inputs=u, outputs=y, time=t, dt=dt) for path in logs]
        kind = sources.from_file(model, dc.Plant) if ":" in model else model
        wrapping = [] if angles is None else [name.strip() for name in angles.split(",")]
        found = dc.identify(read, model=kind, states=states, angles=wrapping, seed=seed)
        typer.echo(json.dumps(found.to_dict(), indent=1) if as_json else found)
        if out is not None:
            dc.save(found, out)
        if plot is not None:
            found.plot(plot)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder, or a saved policy.")],
    folder: Annotated[Path, typer.Option("--c", help="Where to write the C files.")],
    name: Annotated[
        str, typer.Option(help="The prefix of the files and functions.")
    ] = "controller",
    force: Annotated[bool, typer.Option("--force", help="Replace edited files too.")] = False,
) -> None:
    """Write a policy as C99, with a self-test."""
    with _command():
        for path in dc.export_c(_policy(run), folder, name=name, overwrite=force):
            typer.echo(path)
