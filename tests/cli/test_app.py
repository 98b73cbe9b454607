from paths import TESTS
from typer.testing import CliRunner

from allotrace import cli
from allotrace.cli import app


def test_the_released_app_runs_commands_in_the_callers_process():
    assert app is cli.app and not hasattr(cli, "other")
    assert {"check", "record", "replay", "view"} <= {command.callback.__name__ for command in app.registered_commands}
    done = CliRunner().invoke(app, ["check", str(TESTS / "data/recordings/default/copy_overruns_pool_block-bug.arrow")])
    assert done.exit_code == 1 and "error[out-of-bounds]" in done.stdout
