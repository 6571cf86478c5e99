"""The memory bound on a model far above its fixed allowance. `make test-memory` runs this."""

from hub.test_hub_memory import assert_one_copy, peaks_in_mib

MODEL_MIB = 1536


def test_a_sparse_step_keeps_to_the_bound(lab):
    assert_one_copy(peaks_in_mib(lab, MODEL_MIB, dense=False), MODEL_MIB)


def test_a_dense_step_takes_no_second_copy(lab):
    peaks = peaks_in_mib(lab, MODEL_MIB, dense=True)
    print(f"\npeaks in MiB, with a dense step: {peaks}")
    assert max(peaks.values()) < 1.5 * MODEL_MIB
