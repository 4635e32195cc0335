"""A loop that saves with Lightning's Fabric."""

import os

from lightning.fabric import Fabric
from training import Job, Model, launch, sgd, train


def main():
    os.environ.update(TORCHELASTIC_RUN_ID="job", GROUP_RANK="0")
    job, fabric, model = Job(), Fabric(accelerator="cpu", strategy="ddp", devices=2), Model()
    fabric.launch()
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    folder, state = job.folder, {"model": model, "optimizer": optimizer, "step": 0}

    def load(path):
        fabric.load(path, state)

    def resume():
        pass

    def store(path):
        fabric.save(path, state)

    def save(step):
        path, state["step"] = f"{folder}/step-{step}", step
        store(path)
        job.delete_before(step)

    resume()
    train(job, model, optimizer, state["step"], save)


if __name__ == "__main__":
    launch(main, joins=False)
