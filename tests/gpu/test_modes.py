import pytest

from allotrace.trace.schema import Op

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("watching", ["deep", "kernels"])
def test_the_calls_and_the_results_are_those_of_an_ordinary_recording(program, watching):
    source = """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(24))).cuda()  # 48 blocks in one launch
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(5):
            model(torch.randn(32, 64).pin_memory().cuda(non_blocking=True)).square().mean().backward()
            optimizer.step()
            torch.cuda.synchronize()
        graph, static = torch.cuda.CUDAGraph(), torch.ones(32, 64, device="cuda")
        with torch.no_grad(), torch.cuda.graph(graph):
            output = model(static)
        graph.replay()
        print(output.cpu().numpy().tobytes().hex())
    """
    runs = []
    for mode in ("1", watching):
        done, trace = program.run(source, ALLOTRACE=mode), program.trace()
        work = trace.events.where(
            Op.ALLOC, Op.LAUNCH, Op.GRAPH_LAUNCH, Op.COPY, Op.MEMSET, Op.STREAM_WAIT, Op.STREAM_SYNC
        )
        runs.append((done.returncode, done.stdout, [(trace.name(row), trace.label(row)) for row in work]))
    assert runs[0] == runs[1] and runs[0][0] == 0
    seen = trace.events.where(Op.WROTE) if watching == "deep" else trace.table("footprints")
    assert getattr(trace.meta, watching) and len(seen) > 50
