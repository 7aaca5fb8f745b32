from opparity.cli import progress

CASE_ID = "floor/dtype=f32,shape=1024,data=1to100"


def test_a_long_run_without_a_terminal_prints_its_progress(cli, monkeypatch):
    assert "results after" not in cli("check", CASE_ID)
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", 0)
    assert "1 of 1 results after" in cli("check", CASE_ID)
