"""Draw the results of `fusegraph bench --json RESULTS` in SVG: of the scenario beam-memory, curve or profile."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Run = dict[str, Any]
PARTS = {"graphPoolMiB": "graph pool", "logitsMiB": "logits", "beamTablesMiB": "beam tables"}
SHARED = {
    (True, True): "both shared",
    (True, False): "pool shared",
    (False, True): "logits shared",
    (False, False): "neither shared",
}


def read_results(file: Path, scenario: str | None, model: str | None) -> tuple[str, Run, Run]:
    """The scenario, its run and its result."""
    try:
        runs = json.loads(file.read_bytes())["runs"]
    except OSError as error:
        sys.exit(f"Cannot read {file}: {error.strerror}.")
    except (ValueError, KeyError, TypeError):
        sys.exit(f"{file} is not what fusegraph bench --json writes.")
    wanted = [scenario] if scenario else list(CHARTS)
    results = (
        (name, run, (run.get("searches", {}) | run.get("comparisons", {})).get(name)) for run in runs for name in wanted
    )
    found = [each for each in results if each[2] and model in (None, each[1]["model"])]
    if len(found) != 1:
        count = f"{len(found)} results of {' or '.join(wanted)}"
        sys.exit(f"{file} has {count}, but a chart takes one. See --scenario and --model.")
    return found[0]


def title(run: Run, load: str) -> str:
    return f"{run['model']}{' on ' + run['device'] if 'device' in run else ''}\n{load}"


def stack(axes: Axes, bars: dict[str, dict[str, float]], totals: list[str], label: str) -> None:
    """`bars` holds the parts of each bar by name, and `totals` what is written at their ends."""
    ends = [0.0] * len(bars)
    for part in next(iter(bars.values())):
        sizes = [parts[part] for parts in bars.values()]
        axes.barh(list(bars), sizes, left=ends, height=0.6, label=part)
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    for position, (text, end) in enumerate(zip(totals, ends, strict=True)):
        axes.annotate(text, (end, position), xytext=(4, 0), textcoords="offset points", va="center")
    axes.invert_yaxis()
    axes.set(xlabel=label, xlim=(0, 1.2 * max(*ends, 1)))
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def beam_memory(axes: Axes, run: Run, result: Run) -> str:
    rows = result["rows"]
    bars = {
        SHARED[row["sharePool"], row["shareLogits"]]: {PARTS[key]: row.get(key, 0) for key in PARTS} for row in rows
    }
    totals = ["does not fit" if "doesNotFit" in row else f"{row['beyondWeightsAndKvMiB']:,} MiB" for row in rows]
    stack(axes, bars, totals, "MiB beyond weights and KV")
    return f"width {result['width']:,}, context {max(result['context']):,}, batches up to {max(result['batch'])}"


def profile(axes: Axes, run: Run, result: Run) -> str:
    phases = {
        f"{phase}, {row['batch']} x {row['context']:,}": row[phase]
        for phase in ("prefill", "step")
        for row in result["rows"]
    }
    bars = {name: {part: 100 * ms / each["ms"] for part, ms in each["parts"].items()} for name, each in phases.items()}
    stack(axes, bars, [f"{each['ms']:.2f} ms" for each in phases.values()], "% of the time")
    axes.set(xticks=range(0, 101, 20), xlim=(0, 130))
    return "greedy" if result["width"] == 1 else f"{result['width']:,} beams"


def curve(axes: Axes, run: Run, result: Run) -> str:
    names = {"engine": run.get("url", "in process"), "peer": run.get("peer", {}).get("url")}
    rows = [row for row in result["rows"] if "failed" not in row]
    for arm in dict.fromkeys(row["arm"] for row in rows):
        points = {
            row["concurrency"]: (row["figures"]["tokens/s"]["median"], row["figures"]["ms/token"]["median"])
            for row in rows
            if row["arm"] == arm
        }
        axes.plot(*zip(*points.values(), strict=True), marker="o", label=run["labels"].get(arm, names[arm]))
        for clients, point in points.items():
            axes.annotate(str(clients), point, xytext=(0, 5), textcoords="offset points", ha="center")
    axes.set(xlabel="output tokens/s", ylabel="ms a token", xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.legend(frameon=False, loc="lower right")
    return f"{result['load']}; the numbers are clients"


CHARTS = {"beam-memory": beam_memory, "curve": curve, "profile": profile}


def draw(scenario: str, run: Run, result: Run) -> Figure:
    figure = Figure(figsize=(7, 2.7), layout="constrained")
    axes = figure.subplots()
    figure.suptitle(title(run, CHARTS[scenario](axes, run, result)), fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    parser.add_argument("--scenario", choices=CHARTS, help="where the file holds several")
    parser.add_argument("--model", help="likewise")
    parser.add_argument("--labels", nargs=2, metavar=("ENGINE", "PEER"), help="for a curve, in place of the URLs")
    arguments = parser.parse_args()
    # Text stays text, and the same results give the same file.
    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "fusegraph", "font.size": 9, "text.parse_math": False}
    )
    scenario, run, result = read_results(arguments.results, arguments.scenario, arguments.model)
    run["labels"] = dict(zip(("engine", "peer"), arguments.labels or (), strict=False))
    try:
        draw(scenario, run, result).savefig(arguments.svg, format="svg", metadata={"Date": None})
    except OSError as error:
        sys.exit(f"Cannot write {arguments.svg}: {error.strerror}.")


if __name__ == "__main__":
    main()
