import os

from baton_launcher.roles import keep_memory_shareable


def test_expandable_segments_are_turned_off_and_other_settings_kept(monkeypatch, caplog):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64, expandable_segments: True")
    keep_memory_shareable()
    assert os.environ["PYTORCH_ALLOC_CONF"] == "max_split_size_mb:64"
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"].endswith("64, expandable_segments:False")
    assert len(caplog.records) == 1 and "CUDA IPC" in caplog.text
