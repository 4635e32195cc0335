"""A job that imitates, on a CPU, one habit of jobs on GPUs. It saves safely, and resumes."""

_JOB = """
import os, sys, time, torch
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

folder, habit = Path(sys.argv[1]), sys.argv[2]
folder.mkdir(exist_ok=True)
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(2)))
weights = list(model.parameters())
parts = [[each] for each in weights] if habit == "steps-in-backward" else [weights]
optimizers = [torch.optim.SGD(part, lr=0.1, momentum=0.9) for part in parts]
autograd_thread, scaler, step = ThreadPoolExecutor(1), torch.amp.GradScaler("cpu"), 0

def loss():
    return model(torch.randn(4, 256)).square().mean()

def step_unseen():
    with torch.no_grad():
        for each in model.parameters():
            each.mul_(0.99)

class Slow:
    def __reduce__(self):
        time.sleep(0.05)
        return int, ()

if habit == "steps-in-backward":
    for [parameter], own in zip(parts, optimizers):
        def step_in_backward(_, own=own):
            own.step()
            own.zero_grad()
        parameter.register_post_accumulate_grad_hook(step_in_backward)
if saved := sorted(folder.glob("*.pt")):
    if habit == "dummy-step":
        loss().backward()
        optimizers[0].step()
    state = torch.load(saved[-1], weights_only=False)
    model.load_state_dict(state["model"])
    for each, own in zip(optimizers, state["optimizers"]):
        each.load_state_dict(own)
    step = state["step"]
if habit == "graph":
    native = torch._C._CUDAGraph
    native.__new__ = lambda kind, *_: object.__new__(kind)
    native.__init__ = native.capture_begin = native.capture_end = lambda *_, **__: None
    native.replay = lambda _: step_unseen()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    real_sum, torch.Tensor.sum = torch.Tensor.sum, None  # No result can be read in a capture.
    optimizers[0].step()
    torch.Tensor.sum = real_sum
    graph.capture_end()

while step < 14:
    step += 1
    torch.manual_seed(step)
    time.sleep(0.03)
    if habit == "steps-in-backward":
        autograd_thread.submit(loss().backward).result()
    elif habit == "graph":
        graph.replay()
    elif habit == "compiled-optimizer":
        step_unseen()
        optimizers[0].zero_grad()
    elif habit == "unseen-steps" and step > 3:
        time.sleep(float(os.environ.get("UNSEEN_STEP_S", 0)))
        step_unseen()
    else:
        overflows = habit == "overflows" and step in (1, 5, 8)
        scaler.scale(loss() * (float("inf") if overflows else 1)).backward()
        scaler.step(optimizers[0])
        scaler.update()
        optimizers[0].zero_grad()
    if step % 4 == 0:
        state = {"model": model.state_dict(), "optimizers": [o.state_dict() for o in optimizers]}
        torch.save(state | {"step": step, "slow": Slow()}, folder / "partial")
        os.replace(folder / "partial", folder / f"{step:02}.pt")
"""


def habit_job(cli):
    """Write the job, which takes a folder and a habit."""
    (cli.folder / "habit.py").write_text(_JOB)
    return "habit.py"
