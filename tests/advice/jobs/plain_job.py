"""A loop that saves by its own code. Unless it is `replicated`, each rank has its own tensors."""

import io
import os
from contextlib import contextmanager

import torch
from training import Job, Model, barrier, launch, sgd, train


@contextmanager
def opened(job, path, mode):
    """A `careful` job gives a file its name only once that is synced."""
    if "careful" not in job or "r" in mode or "://" in job.folder:
        with job.storage.open(str(path), mode) if "://" in job.folder else open(path, mode) as file:
            yield file
        return
    with open(f"{path}.new", mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.new", path)


def main():
    job = Job()
    folder, is_one_file = job.folder, "one-rank" in job or "same-file" in job or "rank-0" in job
    model = Model(0 if is_one_file else job.rank)
    optimizer, start = sgd(model.parameters()), 0

    def file_in(path):
        return path if is_one_file else f"{path}/rank-{job.rank}"

    def load(path):
        nonlocal start
        with opened(job, file_in(path), "rb") as file:
            state = torch.load(io.BytesIO(file.read()) if "://" in folder else file)
        start = state["step"]
        if "loads-on-rank-0" not in job or job.rank == 0:
            model.load_state_dict(state["model"])
        if "no-optimizer" not in job:
            optimizer.load_state_dict(state["optimizer"])

    def resume():
        whole = job.saved("step-*[0-9]" if is_one_file else "step-*/rank-0")
        whole = [n for n in whole if is_one_file or n in job.saved("step-*/rank-1")]
        if whole and "no-resume" not in job:
            load(f"{folder}/step-{whole[-1]}")

    def save(step):
        path, second_path = f"{folder}/step-{step}", f"{folder}/last"

        def store(state, path):
            if not (is_one_file or "://" in folder):
                os.makedirs(path, exist_ok=True)
            with opened(job, file_in(path), "wb") as file:
                torch.save(state, file)

        def write(state):
            store(state, path)
            if "twice" in job:
                store(state, second_path)

        def afterwards():
            if "rank-0" not in job:
                barrier()
            job.delete_before(step)

        if "deletes-first" in job:
            job.delete_before(step)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        if job.rank == 0 or "rank-0" not in job:
            write(state)
            afterwards()

    resume()
    train(job, model, optimizer, start, save)


if __name__ == "__main__":
    launch(main)
