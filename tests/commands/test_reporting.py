from litloom.commands.reporting import reporting_errors
from litloom.lit_models.core.errors import warn


def test_each_command_gives_a_warning_once(capsys):
    for _ in range(2):
        with reporting_errors():
            for message in ("one", "two", "one"):
                warn(message)
        assert capsys.readouterr().err == "litloom: warning: one\nlitloom: warning: two\n"
