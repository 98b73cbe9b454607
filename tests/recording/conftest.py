import pytest
from journals import VARIED
from paths import TESTS
from program import Program


@pytest.fixture(scope="session")
def varied_journal(fake_driver, tmp_path_factory):
    """Of a killed program, and too short to have had a compactor. Copy it before you change it."""
    folder = tmp_path_factory.mktemp("varied")
    Program(folder, {"ALLOTRACE_CUPTI": str(fake_driver), "PYTHONPATH": str(TESTS / "support")}).run(VARIED)
    (path,) = folder.glob("*.journal")
    return path
