"""A loop that saves with torchsnapshot or torch_checkpointing, and resumes from its newest save."""

import time
from pathlib import Path

import common
import torch


class WithTorchsnapshot:
    commit = "step-*/.snapshot_metadata"

    def __init__(self, model, optimizer, is_sync):
        from torchsnapshot import Snapshot

        self.state, self.pending = {"model": model, "optimizer": optimizer}, None
        self.library, self.is_sync = Snapshot, is_sync

    def save(self, path):
        self.wait()
        if self.is_sync:
            self.library.take(path, self.state)
        else:
            self.pending = self.library.async_take(path, self.state)

    def load(self, path):
        self.library(path).restore(self.state)

    def wait(self):
        if self.pending:
            self.pending.wait()
        self.pending = None

    close = wait


class WithTorchCheckpointing:
    commit = "step-*/*optimizer*"

    def __init__(self, model, optimizer, is_sync):
        import torch_checkpointing as library
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = library.CheckpointManager.Config.with_sync_save()
        if not is_sync:
            staging = library.CheckpointStagerConfig(
                use_pinned_memory=False, use_non_blocking_copy=False
            )
            saver = library.AsyncCheckpointSaverConfig(staging_config=staging)
            config = library.CheckpointManager.Config(save=saver)
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        self.state, self.manager = {"model": model, "optimizer": optimizer}, config.build()

    def save(self, path):
        state = {name: each.state_dict() for name, each in self.state.items()}
        self.pending = self.manager.save(path, state)
        with self.manager.lock():  # It waits until the tensors are copied.
            pass

    def load(self, path):
        for name, state in self.manager.load(path, dict.fromkeys(self.state)).items():
            self.state[name].load_state_dict(state)

    def wait(self):
        self.pending.result()

    def close(self):
        self.manager.close()


def main():
    libraries = {"torchsnapshot": WithTorchsnapshot, "torch-checkpointing": WithTorchCheckpointing}
    parser = common.parser()
    parser.add_argument("library", choices=libraries)
    parser.add_argument("--sync", action="store_true")
    parser.add_argument("--commit", action="store_true", help="call the code that record prints")
    options = parser.parse_args()
    model = common.layers(options)
    optimizer = torch.optim.AdamW(model.parameters())
    saver = libraries[options.library](model, optimizer, options.sync)
    whole = Path(options.folder).glob(saver.commit)
    first = max((int(each.parent.name.removeprefix("step-")) for each in whole), default=0)
    if first:
        saver.load(f"{options.folder}/step-{first}")
    for step in range(first + 1, options.steps + 1):
        time.sleep(options.step_s)
        torch.manual_seed(step)
        model(torch.randn(4, options.width)).square().mean().backward()
        optimizer.step()
        common.note_age(options, step)
        optimizer.zero_grad()
        if step % options.every == 0:
            with common.timed(options, "save", step):
                path = f"{options.folder}/step-{step}"
                if options.commit:
                    saver.save(partial(path))  # noqa: F821
                    saver.wait()
                    commit(path)  # noqa: F821
                else:
                    saver.save(path)
    saver.close()


if __name__ == "__main__":
    main()
