from torch import distributed

from sparrowrl._commands.train import world


def test_a_scheduler_s_world_size_of_one_makes_no_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    with world.joined(timeout=5):
        assert not distributed.is_initialized()
