import pytest

from streamols.cli import main


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        try:
            actual = main(list(map(str, arguments)))
        except SystemExit as exit:
            actual = exit.code
        output = capsys.readouterr()
        assert actual == status, output.err
        return output

    return run
