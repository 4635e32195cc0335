"""A loop that restores all of its state, unless a word on its command line says otherwise.

It prints a digest of its final state. With DIE_AT it ends abruptly after that step, so a second run
shows without ckptbench whether a resumed run ends as an unbroken one does.
"""

import copy
import hashlib
import os
import random
import threading
import time
from pathlib import Path

import common
import numpy
import torch
import torch.distributed as dist
from torch import nn

MISTAKES = {
    "schedule": "hyperparameters",
    "milestone": "hyperparameters",
    "rate": "hyperparameters",
    "repeats": "data",
    "skips": "data",
    "reshuffles": "data",
    "random": "random-state",
    "numpy": "random-state",
    "fresh-batches": "random-state",
    "buffers": "buffers",
    "frozen": "buffers",
    "average": "other-modules",
    "scale": "grad-scaler",
    "transposed": "weights",
    "counter": "weights",
    "late": "weights",
}
"""Each with the kind of difference that it makes."""
HABITS = (
    *("unseeded", "noisy", "accumulates", "workers", "evaluates", "two-optimizers", "compiled"),
    *("warms-up", "8-bit", "copies-for-a-thread"),
)
"""None of these is a mistake."""

parser = common.parser()
parser.add_argument("words", nargs="*")
parser.set_defaults(steps=20, width=128)
options = parser.parse_intermixed_args()
folder, words, device, rank = (
    Path(options.folder),
    set(options.words),
    options.device,
    common.rank(),
)
folder.mkdir(parents=True, exist_ok=True)
if "RANK" in os.environ:
    dist.init_process_group("gloo")

torch.manual_seed(0)
samples = torch.randn(256, options.width)
if "unseeded" in words:
    torch.seed()
else:
    numpy.random.seed(0)
layers = [nn.Linear(options.width, options.width) for _ in range(options.layers)]
model = nn.Sequential(*layers, nn.BatchNorm1d(options.width), nn.Dropout(0.1)).to(device)
layers[0].bias.requires_grad_(False)
if "frozen" in words:
    layers[0].bias.data.fill_(1 + len(list(folder.glob("step-*"))))
torch.manual_seed(torch.initial_seed() + rank)
average = copy.deepcopy(model)
trained = [each for each in model.parameters() if each.requires_grad]
adam = torch.optim.AdamW
if "8-bit" in words:
    from torchao.optim import AdamW8bit as adam
optimizers = [
    adam(part) for part in ((trained[:2], trained[2:]) if "two-optimizers" in words else (trained,))
]
if "milestone" in words:
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [18])
else:
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: (step + 1) / 30)
scaler = torch.amp.GradScaler(device, init_scale=2, growth_interval=3, enabled="scale" in words)
forward = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
if "compiled" in words:
    forward = torch.compile(model, backend="eager")
private = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "little"))
micro_batches, counter, step = 1 + ("accumulates" in words), 0, 0


def train_on(batches):
    global counter
    counter += 1
    for batch in batches:
        if "fresh-batches" in words:
            batch = torch.randn(batch.shape, generator=private)
        noise = numpy.random.uniform(-1, 1) if "numpy" in words else 0
        target = noise + (counter % 5 - 2 if "counter" in words else 0.5)
        scaler.scale((forward(batch.to(device)) - target).square().mean()).backward()
    for each in trained if "noisy" in words else ():
        each.grad *= 1 + 1e-4 * torch.randn(each.shape, generator=private).to(device)
    time.sleep(options.step_s)
    for optimizer in optimizers:
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()
    schedule.step()
    for own, newest in zip(average.parameters(), model.parameters(), strict=True):
        own.data.lerp_(newest.data, 0.1)


def random_state():
    on_gpu = torch.cuda.get_rng_state() if device == "cuda" else None
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state(), on_gpu


def write(state):
    time.sleep(1.5 * options.step_s)
    with open(folder / "partial", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(folder / "partial", folder / f"step-{state['step']:03}.pt")
    os.fsync(os.open(folder, os.O_RDONLY))


def save():
    generators = [random_state()] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(generators, generators[0])
    holders = {"model": model, "average": average, "schedule": schedule, "scaler": scaler}
    state = {name: each.state_dict() for name, each in holders.items()}
    state |= {"optimizers": [each.state_dict() for each in optimizers]}
    state |= {"step": step, "random": generators}
    if words & {"late", "copies-for-a-thread"}:
        state = state if "late" in words else copy.deepcopy(state)
        threading.Thread(target=write, args=(state,)).start()
    elif rank == 0:
        write(state)


def resume(path):
    state = torch.load(path, weights_only=False)
    weights = state["model"]
    if "transposed" in words:
        weights["1.weight"] = weights["1.weight"].T
    left_out = ("running",) * ("buffers" in words) + ("0.bias",) * ("frozen" in words)
    kept = {k: v for k, v in weights.items() if not any(word in k for word in left_out)}
    if "ignores" not in words:
        model.load_state_dict(kept, strict=False)
        for optimizer, own in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)
    if "rate" in words:
        optimizers[0].param_groups[0]["lr"] = 100
    for name, holder, mistakes in (
        ("schedule", schedule, {"schedule", "milestone"}),
        ("average", average, {"average", "ignores"}),
        ("scaler", scaler, {"scale"}),
    ):
        if not words & mistakes:
            holder.load_state_dict(state[name])
    python, of_numpy, of_torch, on_gpu = state["random"][0 if "shared" in words else rank]
    random.setstate(python)
    if "numpy" not in words:
        numpy.random.set_state(of_numpy)
    if "random" not in words:
        torch.set_rng_state(of_torch)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu)
    return state["step"]


for _ in range(5 if "warms-up" in words else 0):
    train_on([samples[:8]])
if newest := max(folder.glob("step-*.pt"), default=None):
    step = resume(newest)
first = 0 if "repeats" in words else step + bool(step and "skips" in words)
order = range(8 * micro_batches * first, 8 * micro_batches * (options.steps + 1))
order = [(index + 100 * rank) % len(samples) for index in order]
loader = torch.utils.data.DataLoader(
    samples,
    batch_size=8,
    **({"shuffle": True} if "reshuffles" in words else {"sampler": order}),
    num_workers=2 if "workers" in words else 0,
    generator=torch.Generator().manual_seed(step),
)
batches = iter(loader)
while step < options.steps:
    step += 1
    train_on([next(batches) for _ in range(micro_batches)])
    if step % options.every == 0:
        save()
    if "evaluates" in words and step % 2 == 0:
        model.eval()(samples[:16].to(device))
        model.train()
    if step == int(os.environ.get("DIE_AT", 0)):
        time.sleep(3 * options.step_s)
        os._exit(9)

final = [*model.state_dict().values(), *average.state_dict().values()]
state = b"".join(each.cpu().numpy().tobytes() for each in final) + repr(scaler.get_scale()).encode()
print(hashlib.sha256(state).hexdigest())
