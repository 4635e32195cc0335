"""A plain loop that saves with `torch.save` or safetensors, and may sleep around each save."""

import os
import time

import common
import torch

parser = common.parser()
parser.add_argument("--safetensors", action="store_true")
for sleep in ("in", "before", "behind", "evaluation"):
    parser.add_argument(f"--{sleep}-s", type=float, default=0.0)
options = parser.parse_args()
if options.safetensors:
    from safetensors.torch import save_file


class Slow:
    def __reduce__(self):
        time.sleep(options.in_s)
        return int, ()


model = common.layers(options)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, options.steps + 1):
    is_behind_a_save = step > options.every and step % options.every == 2
    time.sleep(options.step_s + (options.behind_s if is_behind_a_save else 0))
    model(torch.ones(4, options.width)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % options.every:
        continue
    model.eval()
    time.sleep(options.evaluation_s)
    model.train()
    time.sleep(options.before_s)
    os.makedirs(folder := f"{options.folder}/{step}", exist_ok=True)
    with common.timed(options, "save", step):
        if options.safetensors:
            save_file(model.state_dict(), f"{folder}/model.safetensors")
        else:
            torch.save(model.state_dict(), f"{folder}/model.pt")
        torch.save({"adam": optimizer.state_dict(), "slow": Slow()}, f"{folder}/adam.pt")
