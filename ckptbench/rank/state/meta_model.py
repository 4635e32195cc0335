"""A helper process: build a Hugging Face config's model without memory, and list its tensors."""

import json
import sys
from typing import Any

import torch


def main() -> None:
    try:
        print(json.dumps(_tensors(json.load(sys.stdin))))
    except Exception as error:
        sys.exit(" ".join(str(error).split())[:400] or type(error).__name__)


def _tensors(document: dict[str, Any]) -> list[tuple[str, str, list[int], bool]]:
    import transformers

    # Only classes that ship with transformers are used, and none of these keys reaches them.
    for key in ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation"):
        document.pop(key, None)
    if document["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"it does not know '{document['model_type']}', and no remote code is run; upgrade "
            "it, or give the model's safetensors file"
        )
    config = transformers.CONFIG_MAPPING[document["model_type"]].from_dict(dict(document))
    inner = document.get("text_config") or {}
    names = (each.get(key) for each in (document, inner) for key in ("dtype", "torch_dtype"))
    dtype = getattr(torch, next(filter(None, names), "float32"))
    named = (getattr(transformers, name, None) for name in document.get("architectures") or ())
    model_class = next(filter(None, named), None)
    with torch.device("meta"):
        model = (
            model_class._from_config(config)
            if model_class
            else _default_model(transformers, config)
        )
    model.tie_weights()
    parameters = {id(parameter) for parameter in model.parameters()}
    tensors: dict[int, tuple[str, str, list[int], bool]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        trained = id(tensor) in parameters
        stored = dtype if trained and tensor.is_floating_point() else tensor.dtype
        tensors.setdefault(id(tensor), (name, str(stored), list(tensor.shape), trained))
    return list(tensors.values())


def _default_model(transformers: Any, config: Any) -> Any:
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    maker = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    return maker.from_config(config, trust_remote_code=False)
