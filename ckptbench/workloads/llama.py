"""The `[model]` table of a workload file: a Llama or Mixtral, with Hugging Face's tensor names."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from ckptbench.errors import UsageError
from ckptbench.workloads.tables import Positive, read_table
from ckptbench.workloads.tensors import MAX_TENSORS, Named


class TransformerSizes(Struct, frozen=True):
    hidden: Positive
    ffn: Positive
    layers: Positive
    heads: Positive
    kv_heads: Positive
    vocabulary: Positive


class Llama(TransformerSizes, frozen=True):
    experts: Annotated[int, Meta(ge=0, le=10**8)] = 0

    @classmethod
    def parse(cls, table: object) -> "Llama":
        model = read_table(table, cls)
        if model.layers * (3 * model.experts + 9) > MAX_TENSORS:
            raise UsageError(f"it is past the limit of {MAX_TENSORS:,} tensors")
        return model

    def tensors(self) -> list[Named]:
        return [Named(f"{name}.weight", "bfloat16", shape) for name, shape in self._shapes()]

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield "model.embed_tokens", (self.vocabulary, self.hidden)
        for layer in range(self.layers):
            yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in self._layer())
        yield "model.norm", (self.hidden,)
        yield "lm_head", (self.vocabulary, self.hidden)

    def _layer(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        hidden, ffn = self.hidden, self.ffn
        kv_rows = hidden // self.heads * self.kv_heads
        for name, rows in (("q", hidden), ("k", kv_rows), ("v", kv_rows), ("o", hidden)):
            yield f"self_attn.{name}_proj", (rows, hidden)
        up, down = (ffn, hidden), (hidden, ffn)
        if self.experts:
            yield "block_sparse_moe.gate", (self.experts, hidden)
            for expert in range(self.experts):
                for name, shape in (("w1", up), ("w2", down), ("w3", up)):
                    yield f"block_sparse_moe.experts.{expert}.{name}", shape
        else:
            yield "mlp.gate_proj", up
            yield "mlp.up_proj", up
            yield "mlp.down_proj", down
        yield "input_layernorm", (hidden,)
        yield "post_attention_layernorm", (hidden,)
