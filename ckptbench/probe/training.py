"""The calls that tell how a job trains, besides its optimizer's hooks."""

from __future__ import annotations

from .call import Call, Role

TRAINING_CALLS = (
    Call("torch.nn.modules.module", "Module.train", Role.TRAIN_MODE),
    Call("torch.optim.optimizer", "Optimizer.add_param_group", Role.BUILD),
    Call("torch.amp.grad_scaler", "GradScaler.step", Role.SCALED_STEP),
    Call("torch.cuda.amp.grad_scaler", "GradScaler.step", Role.SCALED_STEP),  # Before torch 2.3.
    Call("torch.cuda.graphs", "CUDAGraph.capture_begin", Role.BEGIN_CAPTURE),
    Call("torch.cuda.graphs", "CUDAGraph.capture_end", Role.END_CAPTURE),
    Call("torch.cuda.graphs", "CUDAGraph.replay", Role.REPLAY),
    Call("transformers.modeling_utils", "PreTrainedModel.from_pretrained", Role.READ_MODEL),
)
