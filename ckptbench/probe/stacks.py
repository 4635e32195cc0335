"""Each training stack, declared once: the calls that a recording wraps."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from . import places, readers
from .call import COPYING, DELETING, WAITING, WRITING, Call, Role
from .places import argument


class Stack(NamedTuple):
    name: str
    """Also the name of its engine."""
    title: str
    packages: tuple[str, ...]
    calls: tuple[Call, ...]
    syncs_unseen: bool = False
    """It syncs its files in processes that report nothing."""
    is_plain: bool = False
    """It only writes and reads files, so the job's own code makes a checkpoint of them."""


def _file_calls(module: str, save: str, load: str, file: str) -> Iterator[Call]:
    written, read = argument(1, file), argument(0, file)
    yield Call(
        module,
        save,
        Role.SAVE,
        WRITING,
        written,
        needs_place=True,
        after=readers.saved_file,
        is_essential=True,
    )
    yield Call(module, load, Role.LOAD, place=read, needs_place=True, after=readers.loaded_file)


TORCH = Stack(
    "torch",
    "torch.save",
    ("torch", "fsspec", "s3fs", "gcsfs"),
    (
        *_file_calls("torch.serialization", "save", "load", "f"),
        Call("torch.nn.modules.module", "Module.load_state_dict", Role.APPLY),
        Call("torch.nn.modules.module", "Module.eval", Role.EVAL_MODE),
        Call("torch.optim.optimizer", "Optimizer.load_state_dict", Role.APPLY),
        Call("torch.optim.optimizer", "Optimizer.zero_grad", Role.ZERO_GRAD),
        Call("torch.distributed.distributed_c10d", "barrier", Role.PART, WAITING),
        Call(
            "fsspec.asyn",
            "sync",
            Role.BESIDE,
            WRITING,
            places.of_upload,
            after=readers.uploaded_file,
            copies=True,
        ),
        Call(
            "fsspec.spec",
            "AbstractBufferedFile.close",
            Role.BESIDE,
            WRITING,
            places.of_written_stream,
            needs_place=True,
            after=readers.closed_stream,
        ),
    ),
    is_plain=True,
)

FILE_COPY = Call(
    "shutil",
    "copyfile",
    Role.BESIDE,
    WRITING,
    argument(0, "src"),
    after=readers.copied_file,
    copies=True,
    stack=TORCH.name,
)

SAFETENSORS = Stack(
    "safetensors",
    "safetensors",
    ("safetensors",),
    tuple(_file_calls("safetensors.torch", "save_file", "load_file", "filename")),
    is_plain=True,
)


def _dcp_calls(package: str = "torch.distributed.checkpoint") -> Iterator[Call]:
    saver, files = f"{package}.state_dict_saver", f"{package}.filesystem"
    loader = f"{package}.state_dict_loader"
    place, of_writer = places.of_dcp, places.of_dcp_writer
    for name in ("save", "save_state_dict"):  # torch 2.1 has only the second.
        yield Call(saver, name, Role.SAVE, place=place, after=readers.dcp_saved, is_essential=True)
    yield Call(saver, "async_save", Role.SAVE, COPYING, place, after=readers.dcp_started)
    for name in ("load", "load_state_dict"):
        yield Call(loader, name, Role.LOAD, place=place, after=readers.loaded)
    for writer in ("_FileSystemWriter", "FileSystemWriter"):  # The first is the base from 2.4 on.
        write = f"{writer}.write_data"
        yield Call(files, write, Role.PART, WRITING, of_writer, after=readers.dcp_wrote)
        yield Call(files, f"{writer}.finish", Role.PART, WRITING)
    yield Call(files, "_write_files_from_queue", Role.WORKER, WRITING)
    for name in ("gather_object", "scatter_object", "broadcast_object", "all_gather_object"):
        yield Call(f"{package}.utils", f"_DistWrapper.{name}", Role.PART, WAITING)
    for name in ("state_dict", "model_state_dict", "optimizer_state_dict"):
        yield Call(f"{package}.state_dict", f"get_{name}", Role.BESIDE, COPYING)
        yield Call(f"{package}.state_dict", f"set_{name}", Role.APPLY)


DCP = Stack(
    "dcp",
    "DCP",
    ("s3torchconnector",),
    tuple(_dcp_calls()),
)
FUTURE_WAIT = Call("concurrent.futures", "Future.result", Role.WAIT, WRITING, stack=DCP.name)


def _trainer_calls(module: str = "transformers.trainer") -> Iterator[Call]:
    yield Call(
        module,
        "Trainer._save_checkpoint",
        Role.SAVE,
        after=readers.trainer_saved,
        is_essential=True,
    )
    yield Call(module, "Trainer.save_model", Role.EXPORT, place=argument(1, "output_dir"))
    yield Call("transformers.trainer_callback", "CallbackHandler.on_save", Role.BESIDE)
    yield Call("transformers.trainer_utils", "rotate_checkpoints", Role.PART, DELETING)
    yield Call(module, "Trainer._rotate_checkpoints", Role.PART, DELETING)
    resumed = argument(1, "resume_from_checkpoint")
    yield Call(
        module, "Trainer._load_from_checkpoint", Role.LOAD, place=resumed, after=readers.loaded
    )
    for name in ("_load_optimizer_and_scheduler", "_load_rng_state"):
        yield Call(module, f"Trainer.{name}", Role.LOAD, place=argument(1, "checkpoint"))
    yield Call(module, "Trainer._evaluate", Role.EVALUATE)
    yield Call(module, "Trainer.evaluate", Role.EVALUATE)


TRAINER = Stack(
    "trainer",
    "Trainer",
    ("transformers",),
    tuple(_trainer_calls()),
)

PRETRAINED = Stack(
    "pretrained",
    "save_pretrained",
    ("transformers",),
    (
        Call(
            "transformers.modeling_utils",
            "PreTrainedModel.save_pretrained",
            Role.EXPORT,
            COPYING,
            argument(1, "save_directory"),
        ),
    ),
    is_plain=True,
)


def _accelerate_calls(module: str = "accelerate.accelerator") -> Iterator[Call]:
    yield Call(
        module,
        "Accelerator.save_state",
        Role.SAVE,
        place=argument(1, "output_dir"),
        after=readers.accelerate_saved,
        is_essential=True,
    )
    yield Call(module, "Accelerator.save_model", Role.EXPORT, place=argument(1, "save_directory"))
    yield Call(module, "Accelerator.get_state_dict", Role.BESIDE, COPYING)
    folder = argument(1, "input_dir")
    yield Call(module, "Accelerator.load_state", Role.LOAD, place=folder, after=readers.loaded)


ACCELERATE = Stack(
    "accelerate",
    "Accelerate",
    ("accelerate",),
    tuple(_accelerate_calls()),
)


def _lightning_calls(pytorch: str, fabric: str) -> Iterator[Call]:
    """Lightning is published under two names."""
    yield Call(
        f"{pytorch}.trainer.trainer",
        "Trainer.save_checkpoint",
        Role.SAVE,
        place=argument(1, "filepath"),
        after=readers.lightning_saved,
        is_essential=True,
    )
    module, connector = f"{pytorch}.trainer.connectors.checkpoint_connector", "_CheckpointConnector"
    dump = f"{connector}.dump_checkpoint"
    yield Call(module, dump, Role.PART, COPYING, after=readers.gathered_state)
    restore = f"{connector}._restore_modules_and_callbacks"
    yield Call(module, restore, Role.LOAD, place=argument(1, "checkpoint_path"))
    yield Call(module, f"{connector}.restore_training_state", Role.APPLY)
    module, save = f"{pytorch}.plugins.io.async_plugin", "AsyncCheckpointIO.save_checkpoint"
    yield Call(module, save, Role.PART, COPYING, after=readers.left_to_background)
    module, remove = f"{pytorch}.callbacks.model_checkpoint", "ModelCheckpoint._remove_checkpoint"
    yield Call(module, remove, Role.BESIDE, DELETING)
    yield Call(f"{pytorch}.loops.evaluation_loop", "_EvaluationLoop.run", Role.EVALUATE)
    module, save = f"{fabric}.plugins.io.torch_io", "TorchCheckpointIO.save_checkpoint"
    yield Call(module, save, Role.SAVE, WRITING, argument(2, "path"))
    yield Call(f"{fabric}.fabric", "Fabric.save", Role.SAVE, place=argument(1, "path"))
    yield Call(f"{fabric}.fabric", "Fabric.load", Role.LOAD, place=argument(1, "path"))


LIGHTNING = Stack(
    "lightning",
    "Lightning",
    ("lightning", "pytorch_lightning"),
    (
        *_lightning_calls("lightning.pytorch", "lightning.fabric"),
        *_lightning_calls("pytorch_lightning", "lightning_fabric"),
    ),
)


def _deepspeed_calls(module: str = "deepspeed.runtime.engine") -> Iterator[Call]:
    engine = "DeepSpeedEngine"
    yield Call(
        module,
        f"{engine}.save_checkpoint",
        Role.SAVE,
        place=places.of_deepspeed,
        after=readers.deepspeed_saved,
        is_essential=True,
    )
    yield Call(module, f"{engine}.save_16bit_model", Role.EXPORT, place=argument(1, "save_dir"))
    yield Call(module, f"{engine}._zero3_consolidated_16bit_state_dict", Role.BESIDE, COPYING)
    yield Call(module, f"{engine}._checkpoint_tag_validation", Role.PART, WAITING)
    yield Call(module, f"{engine}.load_checkpoint", Role.LOAD, place=argument(1, "load_dir"))
    yield Call(module, f"{engine}._configure_optimizer", Role.WORKER)
    # ZeRO steps its inner optimizer once for each group of parameters.
    yield Call(module, f"{engine}._take_model_step", Role.STEP)


def _deepspeed_writer_calls(runtime: str = "deepspeed.runtime") -> Iterator[Call]:
    """The calls of a job whose config has a `writer` under `checkpoint`."""
    yield Call(
        f"{runtime}.checkpoint_engine.fast_checkpoint_engine",
        "FastCheckpointEngine.save",
        Role.SAVE,
        WRITING,
        argument(2, "path"),
        needs_place=True,
        after=readers.deepspeed_wrote,
    )
    yield Call(
        f"{runtime}.model_checkpointing.writer_factory",
        "CheckpointWriterFactory.create_writer",
        Role.PART,
        WRITING,
        after=readers.deepspeed_opened,
    )
    yield Call("deepspeed.io.base_file_writer", "BaseFileWriter.save", Role.WORKER, WRITING)
    yield Call("deepspeed.io.fast_file_writer", "FastFileWriter.save", Role.WORKER, WRITING)
    yield Call(
        f"{runtime}.engine",
        "DeepSpeedEngine._commit_decoupled_checkpoint",
        Role.WAIT,
        WRITING,
        places.of_deepspeed_commit,
        needs_place=True,
        after=readers.deepspeed_committed,
    )


DEEPSPEED = Stack(
    "deepspeed",
    "DeepSpeed",
    ("deepspeed",),
    (*_deepspeed_calls(), *_deepspeed_writer_calls()),
)


def _megatron_calls(package: str = "megatron.core.dist_checkpointing") -> Iterator[Call]:
    module, folder = f"{package}.serialization", argument(1, "checkpoint_dir")
    yield Call(
        module, "save", Role.SAVE, place=folder, after=readers.megatron_saved, is_essential=True
    )
    yield Call(module, "load", Role.LOAD, place=folder, after=readers.loaded)
    # From 0.17 its background saves are those of nvidia-resiliency-ext.
    resiliency = "nvidia_resiliency_ext.checkpointing.async_ckpt"
    for module in (f"{package}.strategies.async_utils", f"{resiliency}.core"):
        yield Call(module, "AsyncCallsQueue.schedule_async_request", Role.BESIDE, COPYING)
        yield Call(module, "AsyncCallsQueue.maybe_finalize_async_calls", Role.WAIT, WRITING)
        yield Call(module, "AsyncRequest.execute_sync", Role.WAIT, WRITING)
    for module in (f"{package}.strategies.filesystem_async", f"{resiliency}.filesystem_async"):
        writer, place = "FileSystemWriterAsync", places.of_dcp_writer
        prepare, retrieve = f"{writer}.prepare_write_data", f"{writer}.retrieve_write_results"
        yield Call(module, prepare, Role.PART, COPYING, place, after=readers.dcp_planned)
        yield Call(module, retrieve, Role.PART, WRITING, place, after=readers.dcp_results)
        yield Call(module, f"{writer}.write_preloaded_data", Role.WORKER, WRITING)


MEGATRON = Stack(
    "megatron",
    "Megatron-Core",
    ("megatron.core",),
    tuple(_megatron_calls()),
    syncs_unseen=True,
)

_DECLARED = (
    TRAINER,
    LIGHTNING,
    ACCELERATE,
    DEEPSPEED,
    MEGATRON,
    DCP,
    PRETRAINED,
    SAFETENSORS,
    TORCH,
)
STACKS = {stack.name: stack for stack in _DECLARED}
"""A stack comes before those that it is built on."""
