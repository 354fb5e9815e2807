"""The sanitizer's workload stays whole as kernels are added."""

import pytest


@pytest.mark.filterwarnings("ignore:Decoding with FP8 weights")
def test_the_shards_together_launch_every_kernel_and_one_alone_does_not(ragged, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # Which kernels run does not depend on their results.
    assert ragged.main(["--shard", "0/2", "--log", str(tmp_path)]) is None
    assert "No case launched" in ragged.main(["--check", str(tmp_path)])
    assert ragged.main(["--shard", "1/2", "--log", str(tmp_path)]) is None
    assert ragged.main(["--check", str(tmp_path)]) is None
