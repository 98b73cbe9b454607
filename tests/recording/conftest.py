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


@pytest.fixture
def obedient(program):
    """Starts a program that runs each line that it is sent, and answers when it has. It ends with its stdin."""
    started = []

    def start(*command, **env):
        """`command` runs the program, in place of Python alone."""
        source = "\nfor line in sys.stdin: exec(line); print(flush=True)"
        started.append(process := program.start(source, stdin=-1, runner=command, **env))

        def do(line):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == "\n", process.stderr.read()

        process.do = do
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
        for pipe in (process.stdin, process.stdout, process.stderr):
            pipe.close()
