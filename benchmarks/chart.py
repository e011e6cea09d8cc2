"""Draws the H100's times against the peers, plain `jax.numpy` and the floor."""

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.case import Case

PICTURE = report.PAGE.with_suffix(".png")
_MARKS = {"floor": ("|", "black"), "plain jax.numpy": ("x", "gray"), "peer": ("s", "tab:orange")}


def draw(cases: list[Case]) -> None:
    results = report.h100_results()
    shown = [x for x in cases if x.name in results and report.peer_times(x, results[x.name])]
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for column, (panel, title) in enumerate(
        zip(panels, ("forward", "forward and backward"), strict=True)
    ):
        for row, case in enumerate(shown):
            result = results[case.name]
            if column >= len(result["ms"]):
                continue
            others = (
                result["floor_ms"],
                result.get("plain_ms"),
                [min(x) for x in zip(*report.peer_times(case, result).values(), strict=True)],
            )
            for (label, (marker, color)), times in zip(_MARKS.items(), others, strict=True):
                if times:
                    ratio = times[column] / result["ms"][column]
                    panel.plot(ratio, row, marker, color=color, label=None if row else label)
        panel.axvline(1, color="tab:blue", label="jaxknn")
        panel.set(
            title=title, xscale="log", xlim=(0.03, 150), xlabel="time, as a multiple of jaxknn's"
        )
        panel.grid(axis="y", alpha=0.3)
    panels[0].set_yticks(range(len(shown)), [case.name for case in shown])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(PICTURE, dpi=90)
