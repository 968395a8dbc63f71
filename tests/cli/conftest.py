import warnings

import pytest


@pytest.fixture(autouse=True)
def _run_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _show_user_warnings():
    """`main` prints each warning to standard error, where the tests read it."""
    warnings.simplefilter("always", UserWarning)  # pytest restores the filters after each test
