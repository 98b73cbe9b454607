"""A library is a library wherever it was installed, and the user's files beside it stay the user's."""

import pickle
import shutil

import pytest
from buffers import BUFFERS

from allotrace.analysis import Analysis
from allotrace.analysis.model.call_sites import is_users, library_of
from allotrace.packages import installed_package
from allotrace.trace.arrow.trace_file import open_trace_file
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.stacks import Frame

pytestmark = pytest.mark.usefixtures("finished_here")

SPILL = """
import ctypes, fake_cuda as cu
for function in (cu._enter, cu.during.__wrapped__, cu.call, cu.create, cu.malloc):  # as CUDA's bindings would be
    function.__code__ = function.__code__.replace(co_filename="/site-packages/cuda/driver.py")
def column():
    return cu.malloc(1024)
def spill(column):
    host = ctypes.create_string_buffer(1024)
    cu.call("cuMemcpyDtoH_v2", cu.address_of(host), column, 1024)
"""


def install(folder, files, listed=None):
    """As `pip install --target` leaves it."""
    record = "".join(f'"{name}",sha256=x,1\r\n' for name in (files if listed is None else listed))
    for name, text in {**files, "tables-1.0.dist-info/RECORD": record}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("file", "package"),
    [
        ("deps/tables/core/a,b.py", "tables"),
        ("deps/single.py", "single"),
        ("deps/tables/../tables.libs/libio.so", "tables"),
        ("deps/train.py", ""),
        ("deps/tables/added_by_the_user.py", ""),
        ("elsewhere/tables/core/a,b.py", ""),
        ("env/site-packages/torch/nn.py", "torch"),
        ("checkout/model/train.py", ""),
        ("bad\0name/train.py", ""),
    ],
)
def test_the_installers_record_decides(tmp_path, file, package):
    install(tmp_path / "deps", {}, ["tables/core/a,b.py", "single.py", "tables.libs/libio.so"])
    (tmp_path / "deps/broken-1.dist-info/RECORD").mkdir(parents=True)
    (egg := tmp_path / "checkout/model.egg-info").mkdir(parents=True)
    (egg / "SOURCES.txt").write_text("model/train.py\n")
    assert installed_package(f"{tmp_path}/{file}") == package


@pytest.mark.parametrize(("is_installed", "severity", "site"), [(True, "note", "app.py"), (False, "warning", "io.py")])
def test_a_library_in_any_folder_may_download_what_it_never_wrote(program, is_installed, severity, site):
    install(deps := program.folder / "deps", {"tables/io.py": SPILL}, None if is_installed else [])
    program.record("""
    sys.path.insert(0, os.path.abspath("deps"))
    import tables.io
    column = tables.io.column()
    tables.io.spill(column)
    """)
    shutil.rmtree(deps)  # the trace is read on another machine
    write_trace(program.trace(), copy := program.folder / "copy.arrow")
    analysis = Analysis(program.trace("copy.arrow"))
    (finding,) = [finding for finding in analysis.findings if finding.kind == "uninitialized-read"]
    assert finding.severity == severity
    assert analysis.sites.frame(analysis.trace.events.stack[finding.ops[0].event]).file.endswith(site)
    with open_trace_file(copy) as file:
        inner = next(frame for frame in pickle.loads(pickle.dumps(file.head.stacks)).frames if "io.py" in frame.file)
    assert library_of(inner) == ("tables" if is_installed else "")
    assert is_users(Frame(*inner))


def test_the_users_variable_is_named_before_the_librarys(program):
    install(program.folder / "deps", {"tables/io.py": "latest = None"})
    source = """
sys.path.insert(0, os.path.abspath("deps"))
import tables.io
results = {"first": [DeviceBuffer(1 << 20)]}
tables.io.latest = results["first"][0]
del tables
"""
    analysis = Analysis(program.record(BUFFERS + source, ALLOTRACE="pools"))
    assert analysis.holders.path[0].startswith("results[")
