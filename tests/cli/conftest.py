import huggingface_hub.constants
import pytest

from stretto._cli import main


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command, and returns its status, its output and its errors."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def command(*arguments):
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command
