"""`run` sees a step of `backward_and_step` a bucket at a time, and judges it as one."""

import pytest
from test_run import each, kinds, text_of, watch

pytestmark = pytest.mark.preload("distclip._cli.run")

ONE_PROCESS = {
    **each("ours_in_backward", ", one_bucket, value, agc, two, accumulate, nan, huge, bfloat16"),
    "ours_in_backward part": "left_out",
}
TWO_RANKS = each("ours_in_backward", "fsdp2, fsdp2 agc, fsdp2 two nan, fsdp2 accumulate, tp")


@pytest.mark.parametrize(("world", "expected"), [(1, ONE_PROCESS), (2, TWO_RANKS)], ids=["one process", "two ranks"])
def test_a_step_in_buckets_is_verified(world, expected, tmp_path):
    reports = watch(world, expected, tmp_path)
    wrong = [words for words, found in reports.items() if kinds(found) != expected[words]]
    assert not wrong, "\n".join(f"{words}: {text_of(tmp_path / words)}" for words in wrong)
    (record,) = next(iter(reports.values()))["records"]
    assert record["last_step"] == 5
    assert 0.4 < record["largest_received"] <= 0.5001
