"""The `jopprl` command. Each subcommand imports what it needs, so that `--help` is fast."""

import gc
import os
import re
import sys
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

import jopprl as jp
from jopprl.cli.flags import parse_column, parse_filters, parse_grid, parse_line_ranges, parse_value

app = typer.Typer(
    help="Opportunistic episodic reinforcement learning: explore when it is cheap, exploit when it is expensive.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

Episodes = Annotated[int, Option(help="The length of each run.")]
Seeds = Annotated[int, Option(help="The number of runs to report.")]
Key = Annotated[int, Option(help="The random key that all seeds derive from.")]
Shard = Annotated[str | None, Option(metavar="I/N", help="Run only part I of N, counting from 0.")]
Device = Annotated[str | None, Option(help="cpu or gpu. By default, the GPU if the job gains from it.")]
Baseline = Annotated[str | None, Option(help="Compare all agents with this one, not each with its base agent.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that are yours, edited or another run's.")]
RepeatedOption = list[str] | None
_SET_HELP = (
    "A setting of the agents, processes or problems. Several values make a grid. "
    "OWNER is a label, agents, variations or problems. Repeatable."
)
Grid = Annotated[RepeatedOption, Option("--set", "--grid", metavar="[OWNER.]NAME=V,...", help=_SET_HELP)]

_INTERRUPTED_STATUS = 130  # what Typer returns after Ctrl-C
_PAPER_VIEW_TITLES = {
    "shared": "At the base agent's best scale",
    "own": "Each at its own best",
    "default": "At the default scales, which are untuned. The two tables above tune them",
}

_is_console_script = False  # if false, `main` was called by a program whose JAX configuration must not change


@app.command("reproduce")
def reproduce_paper(
    variation: Annotated[str, Option(help="The factor: binary, square or beta.")] = "binary",
    out: Annotated[Path, Option(help="The directory for the table and figures.")] = Path("results"),
    episodes: Episodes = 1000,
    seeds: Seeds = 20,
    key: Key = 0,
    overwrite: Overwrite = False,
) -> None:
    """Run the paper's experiment: four agents on three problems."""
    _configure_jax()
    from jopprl.cli import reports
    from jopprl.cli.sweeps import print_table
    from jopprl.studies import paper

    out = out.expanduser()
    options = {"episodes": episodes, "seeds": seeds, "key": key}
    manifest_path = out / f"{variation}.json"
    name_pattern = re.escape(variation) + r"(\.csv|\.md|\.tex|-regret\.png|-scale\.png)"
    with reports.stage_report(manifest_path, name_pattern, _describe_run(options), overwrite) as staging_directory:
        table = reports.write_paper_report(paper.run_study(variation, **options), staging_directory)
    for view_name, rows in table.groupby("scales", sort=False):
        rows = rows.drop(columns=["variation", "scales", "seeds"]).dropna(axis=1, how="all")
        print_table(_PAPER_VIEW_TITLES[str(view_name)], rows)
    print(f"Mean total regret over {seeds} seeds, with paired 95% intervals. {seeds} other seeds chose the scales.")
    print(f"Wrote {out / variation}.csv, .md, .tex, -regret.png and -scale.png")


@app.command("run")
def run_agents(
    context: Context,
    agent: Annotated[RepeatedOption, Option(help="A label, by default UCRL2 and OppUCRL2. Repeatable.")] = None,
    env: Annotated[
        RepeatedOption, Option(help="river_swim, another name, a Gymnasium id or a file. Repeatable.")
    ] = None,
    horizon: Annotated[int | None, Option(help="Steps in an episode, if not the problem's own.")] = None,
    unknown_rewards: Annotated[bool, Option("--unknown-rewards", help="Have agents learn the rewards.")] = False,
    noise: Annotated[str | None, Option(help="The same, with this standard deviation or 'bernoulli'.")] = None,
    low: Annotated[float | None, Option(help="The lower bound that agents are told of unknown rewards.")] = None,
    high: Annotated[float | None, Option(help="The upper bound.")] = None,
    variation: Annotated[
        RepeatedOption, Option(help="binary, square, beta, markov, daily or constant. Repeatable.")
    ] = None,
    grid: Grid = None,
    episodes: Episodes = 1000,
    seeds: Seeds = 20,
    key: Key = 0,
    points: Annotated[int | None, Option(help="How many episodes of each curve to keep.")] = None,
    out: Annotated[Path | None, Option(help="A directory for the runs and a report, from which to resume.")] = None,
    shard: Shard = None,
    device: Device = None,
    trace: Annotated[Path | None, Option(help="A CSV, Excel or Parquet file of factors.")] = None,
    column: Annotated[str | None, Option(help="The trace's column, by name or by index from 0.")] = None,
    where: Annotated[
        RepeatedOption, Option(metavar="COLUMN=VALUE", help="Pick one of the trace's series. Repeatable.")
    ] = None,
    every: Annotated[str | None, Option(help="Average the trace over periods such as 1h.")] = None,
    time: Annotated[
        RepeatedOption, Option(help="The trace's column of times, or false for none. Repeatable.")
    ] = None,
    dayfirst: Annotated[
        bool | None, Option("--dayfirst/--monthfirst", help="The order in the trace's dates.")
    ] = None,
    time_format: Annotated[str | None, Option(help="The format of the trace's times, such as %G-W%V.")] = None,
    timezone: Annotated[str | None, Option(help="The zone of the trace's times, such as Europe/Berlin.")] = None,
    across: Annotated[bool | None, Option("--across/--down", help="The direction of time in the trace.")] = None,
    sheet: Annotated[str | None, Option(help="The trace's sheet, in a workbook.")] = None,
    repeat: Annotated[bool, Option("--repeat", help="Start the trace again at its end.")] = False,
    random_offset: Annotated[bool, Option("--random-offset", help="Start each seed at its own row.")] = False,
    clip: Annotated[bool, Option("--clip", help="Read the trace's negative values as 0.")] = False,
    fill: Annotated[str | None, Option(help="Fill the trace's missing values: linear, previous or zero.")] = None,
    decimal: Annotated[str | None, Option(help="The trace's decimal mark.")] = None,
    separator: Annotated[str | None, Option(help="The character between the trace's cells.")] = None,
    encoding: Annotated[str | None, Option(help="The trace's encoding.")] = None,
    skip: Annotated[RepeatedOption, Option(help="A line of the trace to leave out, or 10-20. Repeatable.")] = None,
) -> None:
    """Run agents on problems, and compare them."""
    _configure_jax()
    from jopprl.cli import builders, sweeps

    trace_options: dict[str, Any] = {
        "column": column,
        "clip": clip,
        "fill": fill,
        "every": every,
        "sheet": sheet,
        "decimal": decimal,
        "separator": separator,
        "repeat": repeat,
        "random_offset": random_offset,
        "where": parse_filters(where or []),
        "skip": parse_line_ranges(skip or []),
        "encoding": encoding,
        "time_format": time_format,
        "timezone": timezone,
    }
    trace_options = {name: value for name, value in trace_options.items() if value}
    # For these three, False is a value that was given.
    if dayfirst is not None:
        trace_options["dayfirst"] = dayfirst
    if across is not None:
        trace_options["across"] = across
    if time:
        trace_options["time"] = False if parse_value(time[0]) is False else time
    if trace_options and not trace:
        flag_name = next(iter(trace_options)).replace("_", "-")
        raise ValueError(f"--{flag_name} needs --trace FILE")

    variation_names = variation or ([] if trace else ["binary"])
    variations = {name: builders.build_process(name) for name in variation_names}
    if trace:
        trace_options["column"] = column and parse_column(column)
        variations[_choose_trace_label(trace, variations)] = jp.variation.Trace.from_csv(trace, **trace_options)

    grid_values = parse_grid(grid or [])
    agents = [builders.build_agent(name) for name in agent or ["UCRL2", "OppUCRL2"]]
    problem_options = {
        "horizon": horizon,
        "unknown_rewards": unknown_rewards or None,
        "noise": noise and parse_value(noise),
        "low": low,
        "high": high,
    }
    problems = {
        name: builders.build_problem_or_factory(name, name, Path(), grid_values, **problem_options)
        for name in env or ["river_swim"]
    }
    sweeps.run_sweep(
        context.obj,
        shard,
        out,
        key=key,
        agents=agents,
        problems=problems,
        variations=variations,
        grid=grid_values,
        episodes=episodes,
        seeds=seeds,
        points=points,
        device=device,
    )


@app.command("sweep")
def run_sweep_file(
    context: Context,
    file: Annotated[Path, Argument(help="A TOML file of agents, problems, variations and a grid.")],
    out: Annotated[Path | None, Option(help="The directory for the runs, if not the file's.")] = None,
    grid: Grid = None,
    seeds: Annotated[int | None, Option(help="The number of runs in each cell, if not the file's.")] = None,
    shard: Shard = None,
    device: Device = None,
) -> None:
    """Run the sweep that a TOML file describes. The same command resumes."""
    _configure_jax()
    from jopprl.cli import config, sweeps

    sweep_options = config.read_config(file, parse_grid(grid or []))
    if out is not None:
        sweep_options["out"] = out
    if seeds is not None:
        sweep_options["seeds"] = seeds
    sweeps.run_sweep(context.obj, shard, **sweep_options, device=device)


@app.command("report")
def report_sweep(
    directory: Annotated[Path, Argument(help="A sweep's directory.")],
    out: Annotated[Path | None, Option(help="Where to write, if not DIRECTORY/report.")] = None,
    baseline: Baseline = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the tables and figures of a sweep's directory."""
    from jopprl.cli import sweeps

    sweeps.write_report(directory, out, baseline, overwrite)


@app.command("leaderboard")
def run_leaderboard(
    context: Context,
    agent: Annotated[RepeatedOption, Option(help="Your agent, as FILE.py:NAME, which is run. Repeatable.")] = None,
    grid: Annotated[
        RepeatedOption, Option("--set", "--grid", metavar="NAME=V1,V2", help="What your agents try.")
    ] = None,
    suite: Annotated[str, Option(help="known or unknown rewards.")] = "known",
    env: Annotated[
        RepeatedOption, Option(help="A problem as for run, or FILE.py:NAME, for the suite's. Repeatable.")
    ] = None,
    horizon: Annotated[int | None, Option(help="Steps in an episode of those problems.")] = None,
    variation: Annotated[RepeatedOption, Option(help="A factor as for run, or FILE.py:NAME. Repeatable.")] = None,
    trace: Annotated[Path | None, Option(help="A file of factors. It repeats, from a random row.")] = None,
    column: Annotated[str | None, Option(help="The trace's column.")] = None,
    rival: Annotated[RepeatedOption, Option(help="A built-in agent to run, in place of all. Repeatable.")] = None,
    out: Annotated[Path, Option(help="The directory for runs, tables and figure.")] = Path("results/leaderboard"),
    episodes: Episodes = 1000,
    seeds: Seeds = 16,
    overwrite: Overwrite = False,
) -> None:
    """Rank your agents and every built-in one. Runs that the directory holds are not made again."""
    _configure_jax()
    from jopprl.cli import advice, builders, imports, reports, sweeps

    problems = imports.resolve_specs(env, lambda name: builders.build_problem(name, horizon=horizon))
    variations = imports.resolve_specs(variation, builders.build_process)
    if horizon is not None and (not env or any(".py:" in name for name in env)):
        raise ValueError(
            "--horizon needs each --env to be a name or a data file. FILE.py:NAME sets its own horizon"
        )
    if trace:
        label = f"{trace.stem} trace" if trace.stem in variations else trace.stem
        trace_column = column and parse_column(column)
        variations[label] = jp.variation.Trace.from_csv(trace, trace_column, repeat=True, random_offset=True)
    sweeps.print_trace_summaries(variations)
    agents = imports.resolve_specs(agent, imports.reject_agent_label)

    out = out.expanduser()
    stem = "leaderboard" if suite == "known" else "leaderboard-unknown"
    name_pattern = stem + r"(-by-problem)?\.(csv|md|tex|png|pdf)"
    # The agents are not part of this description. Their runs stay in `out`, so replacing the tables loses nothing.
    run = _describe_run({"episodes": episodes, "seeds": seeds})
    with reports.stage_report(out / f"{stem}.json", name_pattern, run, overwrite) as staging_directory:
        results = jp.leaderboard(
            agents or None,
            problems or None,
            variations or None,
            grid=parse_grid(grid or []),
            suite=suite,
            rivals=rival,
            episodes=episodes,
            seeds=seeds,
            out=out,
        )
        table = reports.write_leaderboard_report(results, staging_directory / stem)
    print(jp.tables.markdown(table))
    explanation = advice.explain_untuned_entries(agents, results, context.obj)
    if explanation:
        print(f"\n{explanation}")
    print(f"\nWrote the tables and figure to {out}")


@app.command("published")
def run_published_benchmarks(
    only: Annotated[
        RepeatedOption, Option(help="osband, duan, deep_sea or stochastic_deep_sea. Repeatable.")
    ] = None,
    agent: Annotated[
        RepeatedOption, Option(help="An agent for DeepSea, instead of the defaults. Repeatable.")
    ] = None,
    largest: Annotated[int, Option(help="The largest DeepSea size.")] = 50,
    out: Annotated[Path, Option(help="The directory for the table.")] = Path("results/published"),
    key: Key = 0,
    overwrite: Overwrite = False,
) -> None:
    """Run the field's published benchmarks, and write these results beside the published ones."""
    _configure_jax()
    from jopprl.cli import builders, reports

    agents = [builders.build_agent(name) for name in agent] if agent else None
    out = out.expanduser()
    run = _describe_run({"only": only, "agent": agent, "largest": largest, "key": key})
    name_pattern = r"published\.(csv|md|tex)"
    with reports.stage_report(out / "published.json", name_pattern, run, overwrite) as staging_directory:
        table = jp.published.study(only, agents=agents, largest=largest, key=key)
        reports.write_table(table, staging_directory / "published")
    print(jp.tables.markdown(table))
    print(f"\nWrote the table to {out}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Invalid input prints one line to standard error."""
    arguments = sys.argv[1:] if arguments is None else arguments
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _print_diagnostic("Warning", message)
        try:
            return app(list(arguments) or ["--help"], prog_name="jopprl", standalone_mode=False, obj=arguments) or 0
        except (ValueError, OSError, ImportError, MemoryError) as error:
            _print_diagnostic("Error", error)
            return 1
        except Exception as error:
            # Typer's usage errors have a different base class from one release to another.
            if not hasattr(error, "format_message"):
                raise
            _print_diagnostic("Error", error.format_message())
            return 2


def program() -> int:
    """The console script: `main`, with the settings that only a dedicated process may change."""
    global _is_console_script
    _is_console_script = True
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    status = main()
    if status == _INTERRUPTED_STATUS:  # a normal exit would wait for the computation that is still running
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # skips the final collection, which would traverse all those objects
    return status


def _configure_jax() -> None:
    """Configure JAX for a command that runs simulations."""
    if _is_console_script:
        from jopprl.compiler import program_cache

        program_cache.enable_compilation_cache()


def _choose_trace_label(path: Path, used_labels: Collection[str]) -> str:
    candidates = (path.stem, path.name, f"{path.name} trace")
    return next(label for label in candidates if label not in used_labels)


def _describe_run(options: dict[str, Any]) -> dict[str, Any]:
    """Return what identifies a run in a report's manifest: its `options`, and the version of this library."""
    from jopprl.compiler import fingerprints

    return {**options, "jopprl": jp.__version__, "jopprl's code": fingerprints.SOURCE_DIGEST}


def _print_diagnostic(severity: str, message: object) -> None:
    single_line = " ".join(str(message).split())
    print(f"{severity}: {single_line}", file=sys.stderr)
