"""Where kpool keeps a user's files, on each system."""

import platformdirs
import pytest
from platformdirs.macos import MacOS
from platformdirs.unix import Unix
from platformdirs.windows import Windows

from kernel_pool import machine

FOLDERS = {
    "XDG_CACHE_HOME": (machine.cache_folder, ".cache/kpool"),
    "XDG_DATA_HOME": (machine.data_folder, ".local/share/kpool"),
    "XDG_CONFIG_HOME": (machine.config_folder, ".config/kpool"),
}


@pytest.fixture(params=[Unix, MacOS, Windows])
def system(request, home, monkeypatch):
    monkeypatch.setattr(platformdirs, "PlatformDirs", request.param)
    monkeypatch.setattr("platformdirs.windows.get_win_folder", lambda _: str(home / "AppData"))
    return request.param


@pytest.fixture
def home(tmp_path, monkeypatch):
    for variable in FOLDERS:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("variable", FOLDERS)
def test_a_folder_in_use_is_still_found_and_a_named_one_wins(system, home, variable, monkeypatch):
    folder, usual = FOLDERS[variable]
    (home / usual).mkdir(parents=True)
    assert folder() == home / usual
    monkeypatch.setenv(variable, str(home / "named"))
    assert folder() == home / "named/kpool"


@pytest.mark.parametrize("variable", FOLDERS)
def test_a_new_user_gets_the_folder_that_is_native_to_the_system(system, home, variable):
    folder, usual = FOLDERS[variable]
    native = {Unix: usual, MacOS: "Library", Windows: "AppData/kpool"}[system]
    assert folder().is_relative_to(home / native) and "kpool" in folder().parts
    assert not any(home.iterdir())
