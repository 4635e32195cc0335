"""A plain loop with one habit of saving and resuming, whose fate after a crash is known."""

import os
import pickle
import shutil
import signal
import threading
import time
from pathlib import Path

import common
import torch

HABITS = ("safe", "in-place", "deletes-first", "never-syncs", "forgets-optimizer", "never-resumes")
parser = common.parser()
parser.add_argument("--habit", choices=HABITS, default="safe")
parser.add_argument("--pickle", action="store_true", help="save by a route that no probe knows")
parser.add_argument("--thread", action="store_true", help="save in a thread of its own")
parser.add_argument("--on-notice", action="store_true", help="save and end after a SIGTERM")
parser.add_argument("--loader-worker", choices=("plain", "ignores-sigterm"))
parser.add_argument("--by-name", action="store_true", help="sort the checkpoints as text")
parser.add_argument("--remembers", action="store_true", help="delete only what this start saved")
parser.add_argument("--no-folder-sync", action="store_true")
parser.add_argument("--mirror", help="also copy each checkpoint to this file")
parser.add_argument("--export", help="also write the weights alone to this file")
parser.add_argument("--export-at", type=int)
parser.add_argument("--best-at", type=int, help="also copy that step's checkpoint to best.pt")
parser.add_argument("--hang-at", type=int)
parser.add_argument("--fail-at", type=int)
options = parser.parse_args()
folder, habit = Path(options.folder), options.habit


saved_here = []


def checkpoints():
    if options.by_name:
        return sorted(folder.glob("step-*.pt"))
    return sorted(folder.glob("step-*.pt"), key=lambda path: int(path.stem.split("-")[1]))


def write(state, path):
    with open(path, "wb") as file:
        (pickle.dump if options.pickle else torch.save)(state, file)
        if habit != "never-syncs":
            file.flush()
            os.fsync(file.fileno())


def save(state):
    older, path = checkpoints(), folder / f"step-{state['step']}.pt"
    if habit == "in-place":
        write(state, folder / "step-0.pt")
        return
    while habit == "deletes-first" and older:
        older.pop().unlink()
    write(state, folder / "partial")
    os.replace(folder / "partial", path)
    if habit != "never-syncs" and not options.no_folder_sync:
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    for each in older:
        if each in saved_here or not (options.remembers or options.by_name):
            each.unlink()
    if options.remembers:
        saved_here.append(path)
    if state["step"] == options.best_at:
        shutil.copyfile(path, folder / "best.pt")
    if options.mirror:
        shutil.copyfile(path, options.mirror)


model = common.layers(options)
model[0].bias.data.normal_(generator=torch.Generator().manual_seed(os.getpid()))
optimizer, step, writer = torch.optim.AdamW(model.parameters()), 0, None
if checkpoints() and habit != "never-resumes":
    with open(checkpoints()[-1], "rb") as newest:
        saved = (pickle.load if options.pickle else torch.load)(newest)
    model.load_state_dict(saved["model"])
    step = saved["step"]
    if habit != "forgets-optimizer":
        optimizer.load_state_dict(saved["optimizer"])
notice = threading.Event()
if options.on_notice:
    signal.signal(signal.SIGTERM, lambda *_: notice.set())
if options.loader_worker:

    def ignore_sigterm(_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    begin = ignore_sigterm if options.loader_worker == "ignores-sigterm" else None
    batches = iter(
        torch.utils.data.DataLoader(range(step, 10_000), num_workers=1, worker_init_fn=begin)
    )
while step < options.steps:
    step += 1
    if options.loader_worker:
        next(batches)
    time.sleep(3600 if step == options.hang_at else options.step_s)
    assert step != options.fail_at, "the loss is not a number"
    torch.manual_seed(step)
    model(torch.randn(4, options.width)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == options.export_at:
        write(model.state_dict(), folder / options.export)
    is_leaving = notice.is_set()
    if step % options.every == 0 or is_leaving:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        if writer:
            writer.join()
        if options.thread:
            writer = threading.Thread(target=save, args=(pickle.loads(pickle.dumps(state)),))
            writer.start()
        else:
            save(state)
    if is_leaving:
        break
