"""Checkpoints as users have them, written by the libraries alone, and a store that counts."""

import json
import threading
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tests.support import servers
from tests.support.proxy import proxied, s3_error


def weights(layers=4, width=512):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    tensors = {"model.embed_tokens.weight": random(4 * width + 1, width).bfloat16()}
    for layer in range(layers):
        tensors |= {
            f"model.layers.{layer}.mlp.up_proj.weight": random(2 * width, width),
            f"model.layers.{layer}.mlp.down_proj.weight": random(width, 2 * width),
            f"model.layers.{layer}.norm.weight": random(width),
        }
    return tensors | {"scale": random(), "mask": torch.ones(3, dtype=torch.bool)}


def safetensors_model(folder, **shape):
    """Two shards with their index, as `save_pretrained` leaves them."""
    folder.mkdir(parents=True)
    tensors, places = weights(**shape), {}
    for number in (1, 2):
        name, own = f"model-0000{number}-of-00002.safetensors", list(tensors)[number - 1 :: 2]
        save_file({key: tensors[key] for key in own}, folder / name)
        places |= dict.fromkeys(own, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text("{}")
    return folder


def dcp_checkpoint(folder, extra=None, **shape):
    writer = dcp.FileSystemWriter(folder, thread_count=2)
    dcp.save({"model": weights(**shape), "extra": extra or 7}, storage_writer=writer, no_dist=True)
    return folder


def upload(folder, target):
    with servers.store_at(target) as store:
        for path in (path for path in Path(folder).rglob("*") if path.is_file()):
            store.backend.put(str(path.relative_to(folder)), memoryview(path.read_bytes()))


@contextmanager
def read_only_and_counted(target):
    """Yields a proxy that refuses every change, and whose `sent_bytes` are those of objects."""
    lock = threading.Lock()

    def rule(request):
        if request.method not in ("GET", "HEAD"):
            return s3_error(403, "AccessDenied")
        answer = request.forward()
        with lock:
            proxy.sent_bytes += len(answer.body) if "?" not in request.path else 0
        return answer

    with proxied(target, rule) as proxy:
        proxy.sent_bytes = 0
        yield proxy
