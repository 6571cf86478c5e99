"""The arithmetic of `make bench-paper`'s emulated half. Nothing here needs root."""

from itertools import accumulate

import pytest

from command import ROOT, SPARROW


@pytest.fixture(autouse=True)
def bench(monkeypatch):
    for folder in ("paper", "wan", "codec"):
        monkeypatch.syspath_prepend(ROOT / "bench" / folder)


def test_the_step_leaves_out_the_start_and_a_stall_and_pairs_unequal_steps():
    from outcome import steady_step

    taken_at = list(accumulate([90, 40, 99, 99, 30, 60, 30, 120, 30, 60]))
    assert steady_step(taken_at, equal_work=True) == 45
    assert steady_step(taken_at, equal_work=False) == 55


def test_a_run_is_summarised_at_full_size():
    from outcome import Outcome, summarise

    events = []
    for n in range(6):
        at, digest = 50 * n, f"d{n}"
        # The last batch's first job ran twice.
        events += [{"event": "job", "batch": n, "tokens": 100}] * (3 if n == 5 else 2)
        events += [
            {"event": "batch", "at": at},
            {"event": "extraction", "version": n, "began": at},
            {"event": "version", "version": n, "digest": digest, "bytes": 7},
            *({"event": "arrival", "digest": digest, "actor": a, "at": at + a} for a in (1, 3)),
        ]
    record = {"events": events, "shrink": 10, "wan_bytes": 6 * 8}
    assert summarise(record, prompts=2) == Outcome(50, 4, 70, 3, 80)


def test_the_least_bandwidth_follows_the_transfer_time():
    from experiments import least_bandwidth

    assert least_bandwidth({rate: 3 / rate for rate in (50, 100, 400)}) == pytest.approx(150)
    assert least_bandwidth({100: 0.01, 200: 0.005}) is None
    assert least_bandwidth({100: 0.05, 200: 0.01, 400: 0.03}) is None


def test_scaling_keeps_a_transfers_time_and_a_streams_limit():
    from emulation import PAYLOAD_BYTES_A_PACKET, WINDOW_BYTES, Scale
    from experiments import FAR, MODELS
    from setups import DENSE

    (region,) = FAR.regions
    for case in (FAR, FAR.using(DENSE), MODELS["14B"]):
        scale = Scale.fitting(case)
        shape = scale.shape(region)
        seconds = 8e9 / scale.shrink / shape.bits_per_second
        assert seconds * scale.speedup == pytest.approx(8e3 / region.mbit_per_second)
        limit = shape.window_packets * PAYLOAD_BYTES_A_PACKET / shape.round_trip
        full_size = WINDOW_BYTES / (region.round_trip_ms / 1000)
        assert limit * scale.shrink / scale.speedup == pytest.approx(full_size, rel=0.01)


def test_the_simulator_is_given_the_same_case(monkeypatch):
    import agreement
    from experiments import NEAR

    monkeypatch.setattr(agreement, "SPARROW", SPARROW)
    assert agreement.simulated_step(NEAR.ideal(), 1) == pytest.approx(45 + 1, abs=0.1)
    # Training, the transfer and the rollouts make a chain of two steps.
    slow, slower = (agreement.simulated_step(NEAR.at(100), size) for size in (200e6, 300e6))
    assert slower - slow == pytest.approx(8 / 2, rel=0.2)
