"""A loop that saves with Accelerate, under its automatic names."""

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from training import Job, Model, launch, sgd, train


def main():
    job = Job()
    folder = job.folder
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = Accelerator(cpu=True, project_config=project)
    model = Model()
    model.register_buffer("step", torch.tensor(0))
    wrapped, optimizer = accelerator.prepare(model, sgd(model.parameters()))

    def load(path):
        accelerator.load_state(path)

    def resume():
        pass

    def store(path):
        accelerator.save_state(path)

    def save(step):
        path = f"{folder}/step-{step}"
        model.step.fill_(step)
        store(path)
        job.delete_before(step)

    resume()
    train(job, wrapped, optimizer, int(model.step), save)


if __name__ == "__main__":
    launch(main, joins=False)
