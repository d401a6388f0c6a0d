"""Turns saved runs into a page of tables and two plots, and prints a summary of each group."""

import argparse
from pathlib import Path

from benchmarks import plots, records, table

HEADLINE = "operators", "model"  # the groups whose usual sizes are plotted case by case
INTRODUCTION = """# Measurements

Every row of the benchmarks. [Performance](performance.md) gives the method and a summary. This page is written by
`python -m benchmarks.report`."""


def page(sections: dict[str, list[records.Record]]) -> str:
    parts = [INTRODUCTION]
    for title, rows in sections.items():
        machines = "; ".join(dict.fromkeys(row.machine for row in rows))
        parts += [f"## {title.capitalize()}", f"{machines}.", "\n".join([table.HEADER, *map(table.row, rows)])]
    return "\n\n".join(parts) + "\n"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="files from --save. A later row replaces one of its name")
    parser.add_argument("--into", type=Path, required=True, help="the folder for measurements.md and the plots")
    parser.add_argument("--suffix", default="", help="ends the names of those files, to keep two machines apart")
    args = parser.parse_args(arguments)
    try:
        sections = records.sections([record for path in args.runs for record in records.load(path)])
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"cannot read the runs, which must be files from --save: {error}")
    args.into.mkdir(parents=True, exist_ok=True)
    (args.into / f"measurements{args.suffix}.md").write_text(page(sections), encoding="utf-8")
    if any(row.peers for rows in sections.values() for row in rows):
        plots.by_group(sections, args.into / f"speed-by-group{args.suffix}.svg")
    if headline := [row for group in HEADLINE for row in sections.get(group, []) if row.peers]:
        plots.by_case(headline, args.into / f"speed-by-case{args.suffix}.svg")
    print(table.SUMMARY, *(table.summary(title, rows) for title, rows in sections.items()), sep="\n")


if __name__ == "__main__":
    main()
