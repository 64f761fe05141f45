import os

import pytest

from kernel_pool.inside.workdir import folders

pytestmark = pytest.mark.quick


def test_removal_follows_no_link_and_stops_at_nothing(tmp_path):
    canary = tmp_path / "outside" / "canary"
    canary.parent.mkdir()
    canary.touch()
    tree = tmp_path / "tree"
    (tree / "locked").mkdir(parents=True)
    (tree / "locked" / "link").symlink_to(canary.parent)
    os.mkfifo(tree / "fifo")
    (tree / "locked").chmod(0)
    fd = os.open(tree, os.O_DIRECTORY)
    for _ in range(1200):  # deeper than recursion, and longer than a path can be
        os.mkdir("folder", dir_fd=fd)
        fd, parent = os.open("folder", os.O_DIRECTORY, dir_fd=fd), fd
        os.close(parent)
    os.close(fd)
    folders.remove(str(tree))
    assert not tree.exists() and canary.exists()


def test_a_link_is_never_made_inside_a_granted_folder(tmp_path):
    data = tmp_path / "data"
    (data / "deep").mkdir(parents=True)
    links = {"work/data": str(data), "work/data/new/x": str(data / "deep")}
    folders.make_private(str(tmp_path / "root"), links)
    assert os.listdir(data) == os.listdir(tmp_path / "root/work/data") == ["deep"]
