"""`allotrace doctor`."""

import typer

from allotrace.cli._options import JsonOption


def doctor(json: JsonOption = False) -> None:
    """See whether this machine can record, and how to cure what is missing."""
    from dataclasses import asdict

    from rich.text import Text

    from allotrace.cli._progress import progress_bar
    from allotrace.doctor.checks import State, run_checks
    from allotrace.terminal import console, print_json, printable

    with progress_bar("Trying the driver and each library"):
        checks = run_checks()
    can_record = all(check.state != State.PROBLEM for check in checks)
    if json:
        print_json({"can_record": can_record, "checks": [asdict(check) for check in checks]})
    else:
        styles = {State.OK: "green", State.ABSENT: "dim", State.WARNING: "bold yellow", State.PROBLEM: "bold red"}
        out, width = console(), max(len(check.name) for check in checks) + 2
        for check in checks:
            out.print(
                Text.assemble(
                    (f"{check.state:9}", styles[check.state]), f"{check.name:{width}}", printable(check.found)
                )
            )
            if check.cure:
                out.print(Text.assemble(" " * (9 + width), ("cure: ", "bold green"), printable(check.cure)))
        elsewhere = "This machine cannot record in full. It can read, check and replay traces made elsewhere."
        out.print("\n" + ("Ready: ALLOTRACE=1 python app.py" if can_record else elsewhere), style="bold")
    raise typer.Exit(int(not can_record))
