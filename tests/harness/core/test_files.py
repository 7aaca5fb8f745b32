import os

from opparity.core.files import write_atomically


def test_write_atomically_syncs_the_file_before_the_rename_and_the_directory_after(
    tmp_path, monkeypatch
):
    path, fsync_calls = tmp_path / "file", []

    def record_fsync(descriptor):
        fsync_calls.append((os.fstat(descriptor).st_ino, path.exists()))

    monkeypatch.setattr(os, "fsync", record_fsync)
    write_atomically(path, "text")
    assert fsync_calls == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
