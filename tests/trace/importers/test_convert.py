import gzip
import json

from paths import TESTS

TRAINING = TESTS / "data" / "rmm_training.dev0.csv"


def test_a_converted_log_reads_as_the_log_does_even_gzipped(allotrace, tmp_path):
    assert allotrace("convert", TRAINING).stdout == "Wrote rmm_training.dev0.arrow\n"
    (tmp_path / "packed.gz").write_bytes(gzip.compress((tmp_path / "rmm_training.dev0.arrow").read_bytes()))
    converted, original = (json.loads(allotrace("summary", path, "--json").stdout) for path in ("packed.gz", TRAINING))
    assert converted == original
    assert converted["peak_live_bytes"] == 1_470_903_192


def test_nothing_is_overwritten_unasked(allotrace, tmp_path):
    kept = tmp_path / "kept.csv"
    kept.write_bytes(TRAINING.read_bytes())
    assert allotrace("convert", TRAINING, "-o", kept).returncode == 2
    assert allotrace("convert", kept, kept, "--force").returncode == 2
    assert kept.read_bytes() == TRAINING.read_bytes()
    assert allotrace("convert", TRAINING, kept, "--force").returncode == 0
    assert kept.read_bytes().startswith(b"ARROW1")
